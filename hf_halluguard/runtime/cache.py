"""Key-value caches: one that grows without copying, and one that lets companion rows ride along."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, StaticLayer

_HEADROOM = 64


class GrowingLayer(DynamicLayer):
    """Appends into spare room, where transformers' layer copies all it holds at every step."""

    _room: tuple[Tensor, ...] = ()
    keys: Tensor
    values: Tensor

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        start = self.get_seq_length()
        end = start + keys.shape[2]
        # Reordering beams leaves the keys outside the room.
        if not self._room or end > self._room[0].shape[2] or self.keys.data_ptr() != self._room[0].data_ptr():
            self._room = tuple(new.new_zeros(*new.shape[:2], end + _HEADROOM, new.shape[3]) for new in (keys, values))
            if start:
                self._room[0][:, :, :start], self._room[1][:, :, :start] = self.keys, self.values
        self._room[0].narrow(2, start, end - start).copy_(keys)
        self._room[1].narrow(2, start, end - start).copy_(values)
        self.keys, self.values = self._room[0].narrow(2, 0, end), self._room[1].narrow(2, 0, end)
        vars(self.keys)["room"], vars(self.values)["room"] = self._room
        return self.keys, self.values


def room_of(states: Tensor) -> Tensor:
    """Keys or values with the spare positions after them. A product would first copy the mere slice."""
    return getattr(states, "room", states)


def growing_cache(config: Any) -> Cache:
    cache = DynamicCache(config=config)
    cache.layers = [GrowingLayer() if type(layer) is DynamicLayer else layer for layer in cache.layers]
    return cache


class RidingCache(Cache):
    """Gives each cache its own share of the stacked rows. To the model it looks like the first."""

    def __init__(self, real: Cache, companions: Sequence[Cache]) -> None:
        super().__init__(layers=real.layers)
        self.caches = [real, *companions]
        self.latest: list[tuple[Tensor, Tensor]] = []  # each cache's keys and values in the layer that is running

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        shares = zip(self.caches, keys.chunk(len(self.caches)), values.chunk(len(self.caches)), strict=True)
        self.latest = [cache.update(key, value, *args, **kwargs) for cache, key, value in shares]
        return self.latest[0]


def can_carry_riders(cache: Cache | None, layers: int) -> bool:
    """Whether every layer keeps keys and values of its own, and nothing else. Recurrent layers do not."""
    kinds = (DynamicLayer, GrowingLayer, DynamicSlidingWindowLayer, StaticLayer)
    return cache is not None and len(cache.layers) == layers and all(type(layer) in kinds for layer in cache.layers)


def can_drop_last(cache: Cache | None, total: int) -> bool:
    """Whether `crop(-1)` will undo the last of `total` positions."""
    return cache is not None and all(
        (type(layer) in (DynamicLayer, GrowingLayer, StaticLayer) and hasattr(layer, "crop"))
        or (type(layer) is DynamicSlidingWindowLayer and total < layer.sliding_window)
        for layer in cache.layers
    )
