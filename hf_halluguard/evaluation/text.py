"""Measures of a text that need no labels."""

import re
from collections import Counter

_SENTENCE_END = re.compile(r"[.!?]+(?=\s|$)|\n")
# What CHAIR cannot see: quoted text, numbers that do not number a list, and capitalised words inside a sentence.
_SPECIFIC = re.compile(r"""["“][^"”\n]+["”]|(?<=[^\s] )\d+(?:[.,:]\d+)*|(?<=[a-z,] )[A-Z][\w']+(?: [A-Z][\w']+)*""")

LOOPS_ALLOWED, REPEATS_ALLOWED = 2.0, 3.0  # points above plain generation's, for a text to count as fluent


def words(text: str) -> list[str]:
    return re.findall(r"\w+(?:['-]\w+)*", text.lower())


def loops(text: str) -> bool:
    """One sentence of four or more words three times, or one 6-gram five times."""
    sentences = Counter(tuple(each) for part in _SENTENCE_END.split(text) if len(each := words(part)) >= 4)
    return max(sentences.values(), default=0) >= 3 or max(_grams(text, 6).values(), default=0) >= 5


def repeats(text: str) -> float:
    """The share of word 4-grams that already stood in the text."""
    grams = _grams(text, 4)
    return 1 - len(grams) / grams.total() if grams else 0.0


def specifics(text: str) -> int:
    """Distinct names, numbers and quotations, true or not."""
    return len(set(_SPECIFIC.findall(text)))


def is_finished(text: str) -> bool:
    return text.rstrip("\"”')*\n ").endswith((".", "!", "?"))


def cut(text: str, count: int) -> str:
    """The first `count` words."""
    ends = [match.end() for match in re.finditer(r"\S+", text)]
    return text if count >= len(ends) else text[: ends[count - 1] if count else 0]


def _grams(text: str, size: int) -> Counter[tuple[str, ...]]:
    sequence = words(text)
    return Counter(zip(*(sequence[shift:] for shift in range(size)), strict=False))
