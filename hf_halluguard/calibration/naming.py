"""Steering vectors or head gains, trained so that descriptions name more of what is there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hf_halluguard.calibration.object_loss import ObjectLoss, expected_repeats
from hf_halluguard.calibration.samples import Sample
from hf_halluguard.calibration.training import train
from hf_halluguard.methods.base import Processor
from hf_halluguard.methods.savae import HeadBonus
from hf_halluguard.methods.tlvs import FixedSteering, sensitivity
from hf_halluguard.runtime.forcing import ForcedAnswer
from hf_halluguard.runtime.responder import Responder

_FIRST_GAIN, _STEP = 0.2, 4
_TRAINED_TOKENS = 80  # an object that the text names later counts as missed, so the guard learns to name it in time
# Adam moves every value by about the rate, so each of these is divided by the root of the number of values.
_GAIN_RATE, _VECTOR_RATE = 0.5, 0.42
_KL_WEIGHT, _REPEAT_WEIGHT = 1.4, 0.035


@dataclass(frozen=True)
class Naming:
    responder: Responder
    samples: Sequence[Sample]
    objects: ObjectLoss
    bonuses: Tensor  # [samples, object tokens]: what verify will add

    def vectors(self, scales: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """[L, D]. `scales` [L, 1] are TLVS's."""
        shape = self.responder.layout.shape
        start, rate = torch.zeros(shape.layers, shape.hidden_size), _VECTOR_RATE * shape.hidden_size**-0.5
        value, findings = self._train(start, rate, lambda value: FixedSteering(scales * value, torch.ones(1, 1)))
        return scales * value, findings

    def gains(self, heads: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """[L, H], starting from SAVAE's `heads`."""
        layout = self.responder.layout
        start = torch.zeros(layout.shape.layers, layout.shape.heads)
        start[tuple(heads.T)] = _FIRST_GAIN
        rate = _GAIN_RATE * max(start.numel(), 64) ** -0.5
        return self._train(start, rate, lambda value: HeadBonus({n: value[n] for n in layout.attention_layers}, 1))

    def _train(self, start: Tensor, rate: float, guard: Callable[[Tensor], Processor]) -> tuple[Tensor, dict[str, Any]]:
        def loss(value: Tensor, index: int) -> Tensor:
            sample = self.samples[index]
            tokens = sample.tokens[:_TRAINED_TOKENS]
            forced = ForcedAnswer(self.responder, sample.chat, tokens)
            with torch.no_grad():
                plain = forced.logits()
            logits = forced.logits(guard(value))
            drift = _KL_WEIGHT * sensitivity(plain, logits).mean() + _REPEAT_WEIGHT * expected_repeats(logits, tokens)
            return self.objects.of_objects(sample, logits, self.bonuses[index]) + drift

        return train(start, loss, [[index] for index in range(len(self.samples))], rate, _STEP, "Learning to name")
