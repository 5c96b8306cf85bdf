"""The pass beside the real one: the same generated tokens after a blind or a noised prompt."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import Cache

from hf_halluguard.errors import HalluGuardError
from hf_halluguard.runtime.attention import Keys
from hf_halluguard.runtime.compat import CACHE

_PIXELS = ("pixel_values", "pixel_values_videos")


class Companion:
    """It has a cache of its own, which the caller never sees."""

    def __init__(self, prompt: dict[str, Any], cache: Cache) -> None:
        self.prompt, self.cache = prompt, cache
        self.visible: Tensor = prompt["attention_mask"].bool()  # [R, its prompt's length]
        self.padded = not self.visible.all()
        self.total = self.visible.shape[1]
        self.logits = torch.empty(0)  # [R, V] of the newest position

    def prefill(self, forward: Callable[..., Any], rows: int) -> None:
        """`forward` runs once for each prompt; beams and further return sequences copy its result."""
        logits = forward(self.prompt | {CACHE: self.cache, "use_cache": True}).logits[:, -1]
        copies = torch.arange(len(logits), device=logits.device).repeat_interleave(rows // len(logits))
        if rows > len(logits):
            self.cache.reorder_cache(copies)
        self.logits, copies = logits[copies], copies.to(self.visible.device)
        last = self.prompt["position_ids"][..., -1:]
        self._offset = last.expand(*last.shape[:-2], len(logits), 1)[..., copies, :] - self.total
        self.visible, self.prompt = self.visible[copies], {}

    def advance(self) -> Keys:
        """Count one more position, and describe the keys that it will see."""
        self.total += 1
        return Keys(self.total, self.visible if self.padded else None)

    def positions(self, real: Tensor) -> Tensor:
        """Position ids of the newest token, shaped like the real ones: [R, 1], or [axes, R, 1] for M-RoPE."""
        return (self.total + self._offset).to(real.device).expand(*real.shape[:-2], len(self.visible), 1)

    def step_inputs(self, real: Mapping[str, Any]) -> dict[str, Any]:
        """For a pass of its own, where it cannot ride along."""
        self.advance()
        mask = pad(self.visible, (0, self.total - self.visible.shape[1]), value=True).long()
        inputs = {"input_ids": real["input_ids"][:, -1:], "attention_mask": mask, CACHE: self.cache, "use_cache": True}
        if real.get("position_ids") is not None:
            inputs["position_ids"] = self.positions(real["position_ids"])
        return inputs


def noised_prompt(model: Any, arguments: Mapping[str, Any], change: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    """The model's inputs among generate's arguments, with changed pixels."""
    accepted = inspect.signature(model.forward).parameters
    inputs = {name: value for name, value in arguments.items() if name in accepted and isinstance(value, Tensor)}
    if not inputs.keys() & set(_PIXELS):
        raise HalluGuardError(
            f"This method noises the image, and {type(model).__name__} gets no pixel_values in this call; "
            "use a method that compares with the blind prompt, such as 'pai'."
        )
    inputs = {name: change(value) if name in _PIXELS else value for name, value in inputs.items()}
    inputs.pop("labels", None)
    if "position_ids" not in inputs:
        inputs["position_ids"] = model._prepare_position_ids_for_generation(inputs["input_ids"], dict(inputs))
    return inputs
