"""The loss that labels allow: make first mentions of present objects likelier, and those of absent ones less so."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hf_halluguard.calibration.samples import Sample
from hf_halluguard.data.vocabulary import Vocabulary
from hf_halluguard.methods.tlvs import sensitivity

TRAINED_TOKENS = 112  # of each description
_FALSE_WEIGHT = 3.0  # high enough that naming more objects of every kind does not pay
_KL_WEIGHT = 10.0


class ObjectLoss:
    def __init__(self, pieces: Sequence[str], vocabulary: Vocabulary) -> None:
        named = {token: vocabulary.category(piece) for token, piece in enumerate(pieces) if piece.startswith(" ")}
        self.categories = {token: category for token, category in named.items() if category}

    def __call__(self, sample: Sample, logits: Tensor, plain_logits: Tensor) -> Tensor:
        """Logits [T, V] along the sample's own text. An object counts up to the place where that first names it."""
        assert sample.present is not None
        steps, names = len(logits), self.categories.values()
        is_new = torch.arange(steps)[:, None] <= torch.tensor([sample.first_places.get(name, steps) for name in names])
        costs = torch.tensor([-1.0 if name in sample.present else _FALSE_WEIGHT for name in names])
        chances = logits.softmax(-1)[:, list(self.categories)]
        return (chances * (is_new * costs).to(chances)).sum() + _KL_WEIGHT * sensitivity(plain_logits, logits).mean()
