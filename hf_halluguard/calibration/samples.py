"""A calibration photo with the model's own description of it, split into words."""

import re
from bisect import bisect_right
from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Any

from hf_halluguard.data.vocabulary import Vocabulary
from hf_halluguard.runtime.responder import Chat
from hf_halluguard.runtime.tokens import decoded_with_ends


@dataclass(frozen=True)
class Sample:
    chat: Chat
    tokens: Sequence[int]
    text: str
    words: Sequence[range]  # each word's tokens, without punctuation
    mentions: dict[int, bool]  # the first token of each word that names an object -> whether the object is there
    first_mentions: dict[int, bool]  # the same, once for each object

    @classmethod
    def of(
        cls, chat: Chat, tokens: Sequence[int], tokenizer: Any, present: Set[str] | None, vocabulary: Vocabulary
    ) -> "Sample":
        text, ends = decoded_with_ends(tokenizer, tokens)
        words = [
            range(bisect_right(ends, word.start()), bisect_right(ends, word.end() - 1) + 1)
            for word in re.finditer(r"\w+", text)
        ]
        every, first = (
            {bisect_right(ends, each.start): each.category in present for each in found} if present is not None else {}
            for found in (vocabulary.mentions(text), vocabulary.first_mentions(text))
        )
        return cls(chat, tokens, text, words, every, first)
