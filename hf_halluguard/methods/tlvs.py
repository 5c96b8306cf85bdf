"""TLVS: steer the hidden states, the more strongly the more a token depends on the image."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Self

import msgspec
import torch
from torch import Tensor
from transformers import LogitsProcessor

from hf_halluguard.artifacts.calibration import Calibration
from hf_halluguard.artifacts.config import Shape
from hf_halluguard.errors import HalluGuardError
from hf_halluguard.methods.base import BLIND, Choice, Context, Method, Processor, Share, Strength, log_probabilities

GATE_OFFSET = 2.25  # the gate is half open this many σ above μ
_EPSILON = 1e-6
_CAP_SHARE = 2 / 2.7  # of λmax, as published


@dataclass(frozen=True)
class TLVS(Method):
    """Adds λ times a calibrated vector to the output of every layer but the first and the last."""

    name = "tlvs"
    defaults = {"lambda_min": 0.0, "ema": 0.0, "temperature": 1.0, "refined": True, "adaptive": True}  # noqa: RUF012

    lambda_min: Strength | None = None
    lambda_max: Strength | None = None
    ema: Share | None = None
    cap: Annotated[float, msgspec.Meta(ge=0)] | None = None  # infinity lifts it
    temperature: Annotated[float, msgspec.Meta(ge=1e-3, le=1000)] | None = None
    refined: bool | None = None  # False steers along the extracted directions
    adaptive: bool | None = None  # False keeps λ at lambda_max

    @property
    def needs_calibration(self) -> bool:
        return True

    def start(self, context: Context) -> Processor:
        shape, settings = context.shape, self.filled(context.calibration)
        if self.lambda_min is None:  # the calibrated floor gives way to a lower ceiling
            settings = replace(settings, lambda_min=min(settings.lambda_min, settings.lambda_max))
        name = "tlvs.vectors" if settings.refined else "tlvs.directions"
        vectors = context.tensor(name, shape.layers, shape.hidden_size) * context.tensor("tlvs.scales", shape.layers, 1)
        return Steering(vectors.to(context.dtype), settings.gate(context.tensor("tlvs.gate", 2)), context.image.any(-1))

    def gate(self, statistics: Tensor) -> TLVSLogitsProcessor:
        """The gate of these settings, all given, and of the calibrated (μ, σ)."""
        assert self.lambda_max is not None
        settings, (mu, sigma) = self.settings, statistics.tolist()
        if not self.adaptive:
            settings |= {"lambda_min": self.lambda_max, "cap": torch.inf}
        del settings["refined"], settings["adaptive"]
        return TLVSLogitsProcessor(mu=mu, sigma=sigma, **settings)

    @classmethod
    def at_strength(cls, lambda_max: float) -> Self:
        """λ lags by a token, and the one before an object's name is often a mere article: hence the floor."""
        return cls(lambda_min=round(lambda_max / 3, 2), lambda_max=lambda_max, cap=round(lambda_max * _CAP_SHARE, 2))

    @classmethod
    def as_trained(cls) -> Self:
        return cls.at_strength(2.7)

    @classmethod
    def published(cls, shape: Shape) -> Self:
        return cls(lambda_min=0.0, lambda_max=2.7, cap=2.0)

    @classmethod
    def ladder(cls) -> Sequence[Self]:
        return [cls.at_strength(strength) for strength in (0.6, 1.5, 2.7, 4.0)]

    def variants(self, calibration: Calibration) -> Sequence[Self]:
        return [replace(self, ema=0.7), replace(self, cap=self.lambda_max)]


class TLVSLogitsProcessor(LogitsProcessor):
    """From a step's raw logits to the next step's λ: KL, gate, EMA and cap, for each sequence.

    `feed` it the blind logits, then call it with the real ones, which it returns unchanged.
    """

    def __init__(
        self,
        mu: float = 0.0913,
        sigma: float = 0.293,
        lambda_min: float = 0.0,
        lambda_max: float = 2.7,
        ema: float = 0.0,
        cap: float = 2.0,
        temperature: float = 1.0,
    ) -> None:
        if lambda_min > lambda_max:
            raise HalluGuardError(f"TLVS needs lambda_min ({lambda_min}) to be at most lambda_max ({lambda_max}).")
        self.mu, self.sigma, self.lambda_min, self.lambda_max = mu, sigma, lambda_min, lambda_max
        self.ema, self.cap, self.temperature = ema, cap, temperature
        self.sensitivity = self.strength = torch.zeros(())  # [R] after the first call
        self._smoothed = torch.tensor(float(lambda_min))
        self._blind: Tensor | None = None

    def feed(self, blind_logits: Tensor) -> None:
        self._blind = blind_logits

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self._blind is None:
            raise HalluGuardError(
                "TLVSLogitsProcessor cannot steer from generate's logits_processor list; pass halluguard='tlvs'."
            )
        self.sensitivity, self._blind = sensitivity(scores, self._blind, self.temperature), None
        self.advance(self.sensitivity, margin(scores))
        return scores

    def advance(self, sensitivity: Tensor, margin: Tensor) -> Tensor:
        opening = torch.sigmoid((sensitivity - self.mu) / (self.sigma + _EPSILON) - GATE_OFFSET)
        target = self.lambda_min + (self.lambda_max - self.lambda_min) * opening
        self._smoothed = self.ema * self._smoothed + (1 - self.ema) * target
        self.strength = torch.minimum(self._smoothed, self.cap * torch.sigmoid(margin))
        return self.strength

    def reorder(self, parents: Tensor) -> None:
        self._smoothed, self.strength = self._smoothed[parents], self.strength[parents]


class FixedSteering(Processor):
    """h += λ · W[layer], with λ [R, Q] known beforehand."""

    def __init__(self, vectors: Tensor, strengths: Tensor) -> None:
        super().__init__()
        self.vectors, self.output_layers = vectors[:, None, None], range(1, len(vectors) - 1)
        self.steer(strengths)

    def steer(self, strengths: Tensor) -> None:
        self.shifts = (strengths[..., None].to(self.vectors) * self.vectors).unbind()  # [R, Q, D] for each layer

    def edit_output(self, layer: int, hidden: Tensor) -> Tensor:
        return hidden + self.shifts[layer].to(hidden)


class Steering(FixedSteering):
    """The same, with each token's λ set by the gate from the token before."""

    companion = BLIND
    rehearses = True
    traces = ("sensitivity", "strength")

    def __init__(self, vectors: Tensor, gate: TLVSLogitsProcessor, has_image: Tensor) -> None:
        unsteered = torch.zeros(len(has_image), 1, device=has_image.device)
        super().__init__(vectors, unsteered)
        if not self.output_layers:
            raise HalluGuardError("TLVS steers between the first and the last layer, and this model has none there.")
        self.gate, self.has_image = gate, has_image
        self.state["history"] = unsteered  # λ at every answer position, since a call without a cache redoes them all

    def begin(self, tokens: Tensor, width: int) -> None:
        self.steer(self.state["history"][:, -width:])

    def rehearse(self, choice: Choice) -> None:
        self.state["history"] = self._next_strength(choice)

    def read_choice(self, choice: Choice) -> Mapping[str, Tensor]:
        history = self.state["history"]
        self.state["history"] = torch.cat([history, self._next_strength(choice)], dim=1)
        return {"sensitivity": self.gate.sensitivity, "strength": history[:, -1].clone()}

    def reorder(self, parents: Tensor) -> None:
        super().reorder(parents)
        self.gate.reorder(parents)

    def _next_strength(self, choice: Choice) -> Tensor:
        self.gate.feed(choice.companions[BLIND])
        self.gate(choice.tokens, choice.logits)
        return (self.gate.strength * self.has_image)[:, None]


def sensitivity(logits: Tensor, blind_logits: Tensor, temperature: float = 1.0) -> Tensor:
    """VS: KL(with the image ‖ blind), over the last dimension."""
    seeing, blind = (
        log_probabilities(each if temperature == 1 else each.float() / temperature) for each in (logits, blind_logits)
    )
    return torch.linalg.vecdot(seeing.exp(), seeing - blind).clamp(min=0)


def margin(logits: Tensor) -> Tensor:
    """The top logit minus the second."""
    top = logits.float().topk(2).values
    return (top[..., 0] - top[..., 1]).nan_to_num(nan=0.0)
