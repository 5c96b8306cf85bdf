"""Attention for the few queries that a method edits. Everything else stays on the model's own kernel."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from hf_halluguard.errors import HalluGuardError
from hf_halluguard.runtime.cache import room_of

_FEW_KEYS = 150_000  # numbers in one layer's keys
_UNSUPPORTED = {"s_aux": "learned attention sinks", "position_bias": "a position bias"}


class Keys:
    """What one forward pass knows of its key positions, cut or padded to the keys that each layer really has.

    A sliding cache has only the newest keys, and a static one has empty slots after them.
    """

    def __init__(self, total: int, visible: Tensor | None, image: Tensor | None = None) -> None:
        self.total = total  # positions so far, this pass's included
        self._visible, self._image = visible, image  # [R, P]; None: no padding
        self._images: dict[tuple[int, torch.device], Tensor] = {}
        self._masks: dict[tuple[int, int, int | None, torch.device], Tensor | None] = {}

    def image(self, length: int, device: torch.device) -> Tensor:
        """[R, 1, 1, K]."""
        if (length, device) not in self._images:
            assert self._image is not None
            self._images[length, device] = self._aligned(self._image, length, 0).to(device)[:, None, None]
        return self._images[length, device]

    def mask(self, length: int, width: int, window: int | None, device: torch.device) -> Tensor | None:
        """[R or 1, 1, Q, K], true where the last Q queries may look; None if that is everywhere."""
        if (length, width, window, device) not in self._masks:
            mask = None if self._visible is None else self._aligned(self._visible, length, 1).to(device)[:, None, None]
            if width > 1 or length > self.total or (window and window < length):
                last = min(length, self.total)
                age = torch.arange(last - width, last, device=device)[:, None] - torch.arange(length, device=device)
                causal = ((age >= 0) & (age < (window or length)))[None, None]
                mask = causal if mask is None else causal & mask
            self._masks[length, width, window, device] = mask
        return self._masks[length, width, window, device]

    def _aligned(self, values: Tensor, length: int, fill: int) -> Tensor:
        first = max(0, self.total - length)
        return pad(values, (0, first + length - values.shape[1]), value=fill)[:, first:]


def numerics_of(module: Any, options: Mapping[str, Any]) -> tuple[float | None, float | None]:
    """The scaling and the softcap that an attention module's own kernel would apply."""
    for name, meaning in _UNSUPPORTED.items():
        if options.get(name) is not None:
            raise HalluGuardError(f"{type(module).__name__} uses {meaning}, which the guard cannot reproduce.")
    return options.get("scaling"), options.get("softcap") if module.config._attn_implementation != "sdpa" else None


def attend(
    query: Tensor,  # [R, H, Q, d]
    key: Tensor,  # [R, G, K, d], with G groups of heads
    value: Tensor,
    mask: Tensor | None,  # boolean or additive
    scaling: float | None,
    softcap: float | None,
    edit: Callable[[Tensor], Tensor] | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The output [R, Q, H, d], and the weights [R, H, Q, K] if they were computed."""
    rows, heads, width, size = query.shape
    if edit is None and softcap is None and width > 1:
        output = scaled_dot_product_attention(query, key, value, mask, scale=scaling, enable_gqa=True)
        return output.transpose(1, 2), None
    packed = query.reshape(rows, key.shape[1], -1, size)  # a group's heads share its keys, which are never repeated
    # On a CPU the kernel wins over few keys, and two products win over many.
    has_many_keys = key.is_cpu and key.numel() > _FEW_KEYS
    if edit is None and softcap is None and not has_many_keys:
        return scaled_dot_product_attention(packed, key, value, mask, scale=scaling).reshape(rows, 1, heads, -1), None
    length = key.shape[2]
    if has_many_keys:
        key, value = room_of(key), room_of(value)
    elif key.is_cpu:  # where a small half-precision product takes longer to set up than to run
        packed, key, value = packed.float(), key.float(), value.float()
    scores = torch.bmm(packed.flatten(0, 1) * (scaling or size**-0.5), key.flatten(0, 1).mT).view(
        rows, heads, width, -1
    )
    scores = (scores[..., :length] if has_many_keys else scores).float()
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if edit is not None:
        scores = edit(scores)
    if mask is not None:
        scores = torch.where(mask, scores, -torch.inf) if mask.dtype == torch.bool else scores + mask
    weights, value = scores.softmax(-1), value.flatten(0, 1)
    padded = weights if value.shape[1] == length else pad(weights, (0, value.shape[1] - length))
    output = torch.bmm(padded.to(value.dtype).reshape(len(value), -1, value.shape[1]), value).to(query.dtype)
    return output.view(rows, heads, width, -1).transpose(1, 2), weights
