"""Steer: add learned vectors as TLVS does, but at one constant strength, which needs no blind pass."""

from dataclasses import dataclass

from hf_halluguard.methods.base import Context, Method, Processor, Strength
from hf_halluguard.methods.request import guarded_rows
from hf_halluguard.methods.tlvs import FixedSteering


@dataclass(frozen=True)
class Steer(Method):
    name = "steer"
    defaults = {"strength": 1.0, "descriptions_only": True}  # noqa: RUF012

    strength: Strength | None = None
    descriptions_only: bool | None = None

    @property
    def needs_calibration(self) -> bool:
        return True

    def start(self, context: Context) -> Processor:
        settings = self.filled(context.calibration)
        vectors = context.tensor("steer.vectors", context.shape.layers, context.shape.hidden_size)
        rows = guarded_rows(context, self.name, settings.descriptions_only)
        return (
            FixedSteering(vectors.to(context.dtype), settings.strength * rows[:, None]) if rows.any() else Processor()
        )
