"""Gains: SAVAE's update with a learned strength, of either sign, for every head."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from hf_halluguard.methods.base import BLIND, Context, Method, Processor, Strength
from hf_halluguard.methods.request import RequestProbe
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
        if settings.descriptions_only:
            return DescriptionBonus(gains, scale, RequestProbe(context, self.name))
        return HeadBonus(gains, scale)


class DescriptionBonus(HeadBonus):
    companion = BLIND

    def __init__(self, gains: Mapping[int, Tensor], scale: float | Tensor, probe: RequestProbe) -> None:
        super().__init__(gains, scale)
        self.probe = probe

    def read_companion(self, layer: int, hidden: Tensor) -> None:
        self.probe.read(layer, hidden)
        if layer == self.probe.layer:
            rows = self.probe.describes.view(-1, 1, 1, 1)
            self.gains = {index: gain.to(rows.device) * rows for index, gain in self.gains.items()}
