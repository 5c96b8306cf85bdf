"""Where tokens stand in the decoded text."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any


def decoded_with_ends(tokenizer: Any, tokens: Sequence[int]) -> tuple[str, list[int]]:
    """The text, and for each token the number of characters up to and including it."""
    if not tokens:
        return "", []
    # Tokens decoded alone lose their spaces and split characters, so decode each prefix.
    prefixes = tokenizer.batch_decode([tokens[: end + 1] for end in range(len(tokens))], skip_special_tokens=True)
    text = prefixes[-1]
    return text, list(accumulate((min(len(prefix.rstrip("\ufffd")), len(text)) for prefix in prefixes), max))[:-1] + [len(text)]
