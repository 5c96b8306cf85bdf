"""A gain for each head, learned from SAVAE's choice of heads."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hf_halluguard.calibration.object_loss import TRAINED_TOKENS, ObjectLoss
from hf_halluguard.calibration.samples import Sample
from hf_halluguard.calibration.training import train
from hf_halluguard.methods.savae import HeadBonus
from hf_halluguard.runtime.forcing import ForcedAnswer
from hf_halluguard.runtime.responder import Responder

_START, _STEP = 0.2, 4
# Adam moves every gain by about the rate, so many heads together need a lower one. It was chosen for 270.
_RATE_TIMES_ROOT_OF_HEADS = 0.55


def fit_gains(
    responder: Responder, samples: Sequence[Sample], heads: Tensor, objects: ObjectLoss
) -> tuple[Tensor, dict[str, Any]]:
    """[L, H]."""
    layout = responder.layout

    def loss(gains: Tensor, sample: Sample) -> Tensor:
        forced = ForcedAnswer(responder, sample.chat, sample.tokens[:TRAINED_TOKENS])
        with torch.no_grad():
            plain = forced.logits()
        return objects(
            sample, forced.logits(HeadBonus({layer: gains[layer] for layer in layout.attention_layers}, 1)), plain
        )

    gains = torch.zeros(layout.shape.layers, layout.shape.heads)
    gains[tuple(heads.T)] = _START
    rate = _RATE_TIMES_ROOT_OF_HEADS * max(gains.numel(), 64) ** -0.5
    return train(gains, loss, [[sample] for sample in samples], rate, _STEP, "Learning head gains")
