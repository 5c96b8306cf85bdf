"""Where tokens stand in the decoded text."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from torch import Tensor

from hf_halluguard.errors import HalluGuardError

DEFAULT_THRESHOLD = 0.5


@dataclass(frozen=True)
class RiskySpan:
    start: int  # characters
    end: int
    text: str
    risk: float


def flag_risky(
    tokenizer: Any,
    tokens: Sequence[int] | Tensor,
    risk: Sequence[float] | Tensor | None,
    threshold: float = DEFAULT_THRESHOLD,
) -> tuple[str, list[RiskySpan]]:
    """The decoded text, and its words whose risk reaches the threshold.

    `risk` is one row of `out.halluguard.risk`, and `tokens` that row of `out.sequences`, with or without the prompt.
    """
    if risk is None:
        raise HalluGuardError("This call gave no risk; add 'monitor' to its halluguard keyword.")
    if len(tokens) < len(risk) or any(isinstance(each, Tensor) and each.ndim != 1 for each in (tokens, risk)):
        raise HalluGuardError("flag_risky takes one sequence's tokens, and its row of out.halluguard.risk.")
    text, ends = decoded_with_ends(tokenizer, [int(token) for token in tokens[len(tokens) - len(risk) :]])
    margin, spans = len(text) - len(text.lstrip()), []
    for word in re.finditer(r"\w+(?:['-]\w+)*", text):
        highest = float(max(risk[bisect_right(ends, word.start()) : bisect_right(ends, word.end() - 1) + 1]))
        if highest >= threshold:
            spans.append(RiskySpan(word.start() - margin, word.end() - margin, word[0], round(highest, 3)))
    return text.strip(), spans


def decoded_with_ends(tokenizer: Any, tokens: Sequence[int]) -> tuple[str, list[int]]:
    """The text, and for each token the number of characters up to and including it."""
    if not tokens:
        return "", []
    # Tokens decoded alone lose their spaces and split characters, so decode each prefix.
    prefixes = tokenizer.batch_decode([tokens[: end + 1] for end in range(len(tokens))], skip_special_tokens=True)
    text = prefixes[-1]
    lengths = (min(len(prefix.rstrip("\ufffd")), len(text)) for prefix in prefixes[:-1])
    return text, [*accumulate(lengths, max), len(text)]
