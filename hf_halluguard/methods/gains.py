"""Gains: SAVAE's update with a learned strength, of either sign, for every head."""

from dataclasses import dataclass

from torch import Tensor

from hf_halluguard.methods.base import Context, Method, Processor, Strength
from hf_halluguard.methods.savae import HeadBonus, taper


@dataclass(frozen=True)
class Gains(Method):
    name = "gains"

    scale: Strength | None = None

    @property
    def needs_calibration(self) -> bool:
        return True

    def start(self, context: Context) -> Processor:
        gains = context.tensor("gains.values", context.shape.layers, context.shape.heads)
        scale: float | Tensor = (
            self.scale if self.scale is not None else self.filled(context.calibration).scale * taper(context, self.name)
        )
        return HeadBonus({layer: gains[layer] for layer in context.attention_layers}, scale)
