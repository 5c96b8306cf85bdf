"""A calibration photo with the model's own description of it, split into words."""

import re
from bisect import bisect_right
from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Any

from hf_halluguard.data.vocabulary import Vocabulary
from hf_halluguard.evaluation.benchmark import Item
from hf_halluguard.runtime.responder import Chat
from hf_halluguard.runtime.tokens import decoded_with_ends


@dataclass(frozen=True)
class Sample:
    item: Item
    present: Set[str] | None  # the objects in the photo, if they are known
    tokens: Sequence[int]
    text: str
    words: Sequence[range]  # each word's tokens, without punctuation
    mentions: dict[int, str]  # the first token of each word that names an object -> the object

    @classmethod
    def of(
        cls, item: Item, present: Set[str] | None, tokens: Sequence[int], tokenizer: Any, vocabulary: Vocabulary
    ) -> Sample:
        text, ends = decoded_with_ends(tokenizer, tokens)
        words = [
            range(bisect_right(ends, word.start()), bisect_right(ends, word.end() - 1) + 1)
            for word in re.finditer(r"\w+", text)
        ]
        mentions = {bisect_right(ends, each.start): each.category for each in vocabulary.mentions(text)}
        return cls(item, present, tokens, text.strip(), words, mentions)

    @property
    def chat(self) -> Chat:
        return Chat(self.item.photo, self.item.questions)

    @property
    def first_places(self) -> dict[str, int]:
        return {category: token for token, category in reversed(self.mentions.items())}

    @property
    def first_mentions(self) -> dict[int, bool]:
        """The token at which each object is first named -> whether it is there. Empty without labels."""
        if self.present is None:
            return {}
        return dict(sorted((token, category in self.present) for category, token in self.first_places.items()))

    @property
    def real_mentions(self) -> list[int]:
        return [token for token, category in self.mentions.items() if category in (self.present or ())]
