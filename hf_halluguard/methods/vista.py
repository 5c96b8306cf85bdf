"""VISTA (Li et al.): turn each MLP's output towards what the image added, and mix late layers into the logits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from hf_halluguard.artifacts.config import Shape
from hf_halluguard.methods.base import BLIND, Band, Choice, Context, Method, Processor, Share, Strength

# Where the image has not reached the last token yet, as after a short convolution, v is rounding error: no direction.
_ROUNDING = 0.01


@dataclass(frozen=True)
class VISTA(Method):
    name = "vista"
    defaults = {"strength": 0.02, "mix": 0.1}  # noqa: RUF012

    strength: Strength | None = None  # the paper's λ
    mix: Share | None = None  # the lens's share of the logits
    layers: Band | None = None  # where the lens reads

    def start(self, context: Context) -> Processor:
        settings = self.filled(context.calibration)
        return VISTAProcessor(settings.strength, settings.mix, context.band(settings.layers, (25, 30)), context)

    @classmethod
    def published(cls, shape: Shape) -> Self:
        return cls(strength=0.17, mix=0.3)

    @classmethod
    def ladder(cls) -> Sequence[Self]:
        return [cls(strength=0.02, mix=0.1), cls(strength=0.06, mix=0.3), cls(strength=0.17, mix=0.3)]


class VISTAProcessor(Processor):
    companion = BLIND
    rehearses = True

    def __init__(self, strength: float, mix: float, lens_layers: range, context: Context) -> None:
        super().__init__()
        self.strength, self.mix, self.lens_layers, self.context = strength, mix, lens_layers, context
        self.output_layers = self.mlp_layers = range(context.shape.layers)
        self.seeing: dict[int, Tensor] = {}  # [R, D] at the newest position
        self.blind: dict[int, Tensor] = {}
        self.directions: dict[int, Tensor] = {}  # [R, 1, D], and zero in rows without an image

    def read_companion(self, layer: int, hidden: Tensor) -> None:
        self.blind[layer] = hidden

    def edit_output(self, layer: int, hidden: Tensor) -> Tensor:
        self.seeing[layer] = hidden[:, -1].clone()
        return hidden

    def rehearse(self, choice: Choice) -> None:
        has_image = self.context.image.any(-1, keepdim=True)
        for layer, seeing in self.seeing.items():
            added = seeing.float() - self.blind[layer].float()
            floor = _ROUNDING * seeing.float().norm(dim=-1, keepdim=True)
            direction = added / torch.maximum(added.norm(dim=-1, keepdim=True), floor)
            self.directions[layer] = (direction * has_image.to(direction.device))[:, None]

    def edit_mlp(self, layer: int, hidden: Tensor) -> Tensor:
        if layer not in self.directions:  # the rehearsal
            return hidden
        direction, norm = self.directions[layer], hidden.float().norm(dim=-1, keepdim=True)
        unit = normalize(hidden.float(), dim=-1)
        opposition = -(unit * direction).sum(-1, keepdim=True).clamp(max=0)
        return (normalize(unit + self.strength * (1 + opposition) * direction, dim=-1) * norm).to(hidden.dtype)

    def edit_logits(self, logits: Tensor, choice: Choice) -> Tensor:
        late = torch.stack([self.seeing[layer].to(logits.device) for layer in self.lens_layers])
        lens = self.context.lens(self.context.final_norm(late).mean(0))  # the head is linear, so one call serves all
        return (1 - self.mix) * logits + self.mix * lens.to(logits)
