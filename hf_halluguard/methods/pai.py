"""PAI (Liu et al.): amplify every head's scores on image keys, then contrast with the blind logits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from hf_halluguard.artifacts.config import Shape
from hf_halluguard.methods.base import Band, Context, Method, Processor, Share, Strength
from hf_halluguard.methods.contrast import ContrastProcessor
from hf_halluguard.methods.savae import taper


@dataclass(frozen=True)
class PAI(Method):
    name = "pai"
    defaults = {"alpha": 0.1, "gamma": 1.1, "cutoff": 0.1}  # noqa: RUF012

    alpha: Strength | None = None
    gamma: Strength | None = None  # 1 is no contrast
    cutoff: Share | None = None
    layers: Band | None = None

    def start(self, context: Context) -> Processor:
        settings = self.filled(context.calibration)
        layers = context.attention_band(settings.layers, (2, 31))
        alpha = self.alpha if self.alpha is not None else settings.alpha * taper(context, self.name)
        return PAIProcessor(alpha, layers, settings.gamma, settings.cutoff)

    @classmethod
    def published(cls, shape: Shape) -> Self:
        return cls(alpha=0.2, gamma=1.1)

    @classmethod
    def ladder(cls) -> Sequence[Self]:
        return [cls(alpha=0.1, gamma=1.1), cls(alpha=0.2, gamma=1.1), cls(alpha=0.3, gamma=1.5)]


class PAIProcessor(ContrastProcessor):
    def __init__(self, alpha: float | Tensor, layers: Sequence[int], gamma: float, cutoff: float) -> None:
        super().__init__(gamma - 1, cutoff)  # γ·(a − b) + b = a + (γ − 1)·(a − b)
        self.alpha, self.score_layers = torch.as_tensor(alpha, dtype=torch.float32).view(-1, 1, 1, 1), layers

    def edit_scores(self, layer: int, scores: Tensor, image: Tensor) -> Tensor:
        self.alpha = self.alpha.to(scores.device)
        return torch.addcmul(scores, scores.abs(), image * self.alpha)
