"""Devils in the middle layers (Jiang et al.): SAVAE's update on every head of a band of layers."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Self

from hf_halluguard.artifacts.config import Shape
from hf_halluguard.methods.base import Band, Context, Method, Processor, Strength
from hf_halluguard.methods.savae import SAVAEAttentionProcessor, taper


@dataclass(frozen=True)
class Devils(Method):
    name = "devils"
    defaults = {"alpha": 0.2}  # noqa: RUF012

    alpha: Strength | None = None
    layers: Band | None = None

    def start(self, context: Context) -> Processor:
        settings = self.filled(context.calibration)
        heads = list(product(context.attention_band(settings.layers, (5, 18)), range(context.shape.heads)))
        alpha = self.alpha if self.alpha is not None else settings.alpha * taper(context, self.name)
        return SAVAEAttentionProcessor(alpha, heads, context.shape.heads)

    @classmethod
    def published(cls, shape: Shape) -> Self:
        return cls(alpha=0.5)

    @classmethod
    def ladder(cls) -> Sequence[Self]:
        return [cls(alpha=alpha) for alpha in (0.15, 0.3, 0.5)]
