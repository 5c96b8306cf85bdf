"""Gains: SAVAE's update with a learned strength, of either sign, for every head."""

from dataclasses import dataclass

from hf_halluguard.methods.base import Context, Method, Processor, Strength
from hf_halluguard.methods.request import guarded_rows
from hf_halluguard.methods.savae import HeadBonus, taper

# Gains of both signs add little attention overall. At this power, 13 tiles move the logits about as far as one does.
_TAPER = 0.1


@dataclass(frozen=True)
class Gains(Method):
    name = "gains"
    defaults = {"descriptions_only": True}  # noqa: RUF012

    scale: Strength | None = None
    descriptions_only: bool | None = None  # they are learned on descriptions, and tilt yes/no answers towards yes

    @property
    def needs_calibration(self) -> bool:
        return True

    def start(self, context: Context) -> Processor:
        settings = self.filled(context.calibration)
        values = context.tensor("gains.values", context.shape.layers, context.shape.heads)
        gains = {layer: values[layer] for layer in context.attention_layers}
        scale = self.scale if self.scale is not None else settings.scale * taper(context, self.name, _TAPER)
        return HeadBonus(gains, scale * guarded_rows(context, self.name, settings.descriptions_only))
