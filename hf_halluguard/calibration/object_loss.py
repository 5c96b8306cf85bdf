"""The losses that labels allow: make first mentions of present objects likelier, and those of absent ones less so."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from hf_halluguard.calibration.samples import Sample
from hf_halluguard.data.vocabulary import Vocabulary

_FALSE_MENTION = 3.0  # high enough that naming more objects of every kind does not pay
_FALSE_OBJECT = 0.45  # low, because most of the absent objects that it counts never win a greedy choice
_EVEN_ODDS = 0.3  # the summed probability at which an object is as likely to be named as not


class ObjectLoss:
    """Of logits [T, V] along a sample's own text. An object counts up to the place where that first names it."""

    def __init__(self, pieces: Sequence[str], vocabulary: Vocabulary) -> None:
        named = {token: vocabulary.category(piece) for token, piece in enumerate(pieces) if piece.startswith(" ")}
        self.categories = {token: category for token, category in named.items() if category}

    def of_mentions(self, sample: Sample, logits: Tensor) -> Tensor:
        return self._chances(sample, logits) @ _costs(sample, [*self.categories.values()], _FALSE_MENTION).to(logits)

    def of_objects(self, sample: Sample, logits: Tensor, bonuses: Tensor) -> Tensor:
        """Each object counts once at most, so nothing is gained by naming sooner one that is named anyway."""
        names = sorted(set(self.categories.values()))
        owners = torch.tensor([names.index(name) for name in self.categories.values()], dtype=torch.long)
        chances = self._chances(sample, logits).cpu() * bonuses.exp()
        sums = torch.zeros(len(names)).index_add(0, owners, chances)
        return sums / (sums + _EVEN_ODDS) @ _costs(sample, names, _FALSE_OBJECT)

    def _chances(self, sample: Sample, logits: Tensor) -> Tensor:
        """[object tokens]."""
        places, steps = sample.first_places, len(logits)
        is_new = torch.arange(steps)[:, None] <= torch.tensor(
            [places.get(name, steps) for name in self.categories.values()]
        )
        return (logits.softmax(-1)[:, list(self.categories)] * is_new.to(logits.device)).sum(0)


def _costs(sample: Sample, names: Sequence[str], false_weight: float) -> Tensor:
    assert sample.present is not None
    return torch.tensor([-1.0 if name in sample.present else false_weight for name in names])


def expected_repeats(logits: Tensor, tokens: Sequence[int]) -> Tensor:
    """The probability, summed over the text, of completing a run of three tokens that it already has."""
    followers: dict[tuple[int, ...], set[int]] = defaultdict(set)
    repeats = torch.zeros_like(logits, dtype=torch.bool)
    for place in range(2, len(tokens)):
        seen = followers[tuple(tokens[place - 2 : place])]
        repeats[place, list(seen)] = True
        seen.add(tokens[place])
    return logits.softmax(-1)[repeats].sum()
