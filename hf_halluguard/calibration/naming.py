"""Head gains and steering vectors, trained together so that descriptions name more of what is there."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hf_halluguard.calibration.object_loss import ObjectLoss, expected_repeats
from hf_halluguard.calibration.samples import Sample
from hf_halluguard.calibration.training import train
from hf_halluguard.methods.savae import HeadBonus
from hf_halluguard.methods.tlvs import FixedSteering, sensitivity
from hf_halluguard.runtime.forcing import ForcedAnswer
from hf_halluguard.runtime.responder import Responder

_START, _STEP = 0.2, 4
_TRAINED_TOKENS = 80  # an object that the text names later counts as missed, so the guard learns to name it in time
# Adam moves every value by about the rate, so each of these is divided by the root of the number of values.
_GAIN_RATE, _VECTOR_RATE = 0.5, 0.42
_KL_WEIGHT, _REPEAT_WEIGHT = 1.4, 0.035


def fit_gains_and_vectors(
    responder: Responder,
    samples: Sequence[Sample],
    objects: ObjectLoss,
    bonuses: Tensor,  # [samples, object tokens]: what verify will add
    heads: Tensor,  # SAVAE's, from which the gains start
    scales: Tensor,  # [L, 1], as TLVS's
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """[L, H] and [L, D]."""
    layout, shape = responder.layout, responder.layout.shape
    gain_rate = _GAIN_RATE * max(shape.layers * shape.heads, 64) ** -0.5

    def parts(value: Tensor) -> tuple[Tensor, Tensor]:
        gains, vectors = value.split([shape.heads, shape.hidden_size], dim=1)
        return gain_rate * gains, _VECTOR_RATE * shape.hidden_size**-0.5 * scales * vectors

    def loss(value: Tensor, index: int) -> Tensor:
        (gains, vectors), sample = parts(value), samples[index]
        tokens = sample.tokens[:_TRAINED_TOKENS]
        forced = ForcedAnswer(responder, sample.chat, tokens)
        with torch.no_grad():
            plain = forced.logits()
        logits = forced.logits(
            HeadBonus({layer: gains[layer] for layer in layout.attention_layers}, 1),
            FixedSteering(vectors, torch.ones(1, 1)),
        )
        drift = _KL_WEIGHT * sensitivity(plain, logits).mean() + _REPEAT_WEIGHT * expected_repeats(logits, tokens)
        return objects.of_objects(sample, logits, bonuses[index]) + drift

    start = torch.zeros(shape.layers, shape.heads + shape.hidden_size)
    start[tuple(heads.T)] = _START / gain_rate
    value, findings = train(start, loss, [[index] for index in range(len(samples))], 1, _STEP, "Learning to name")
    return *parts(value), findings
