"""Tables of what each token is in English spelling: a word, a sentence's end, a word that claims something."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_EMPTY_WORDS = Path(__file__).with_name("empty_words.txt")


def pieces(tokenizer: Any, vocab_size: int) -> list[str]:
    """Each token as it reads inside a text. Decoded alone, it might lose its leading space."""
    anchor = tokenizer.encode("a", add_special_tokens=False)[-1]
    pairs = [[anchor, token] for token in range(min(vocab_size, len(tokenizer)))]
    options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
    start = len(tokenizer.decode([anchor], **options))
    return [text[start:] for text in tokenizer.batch_decode(pairs, **options)] + [""] * (vocab_size - len(pairs))


def common_words(pieces: Sequence[str]) -> Tensor:
    """[V]: tokens that start a word in lower case, and so no name, number or quotation."""
    return _matching(pieces, r" [a-z]+")


def content_words(pieces: Sequence[str]) -> Tensor:
    """[V]: tokens that start a word which says something about the picture."""
    empty = set(_EMPTY_WORDS.read_text(encoding="utf-8").split())
    is_empty = torch.tensor([piece.strip().lower() in empty for piece in pieces])
    return _matching(pieces, r"( [^\W_]|[A-Z])\w*") & ~is_empty & ~_matching(pieces, r" \w{4,}ly")


def sentence_breaks(pieces: Sequence[str]) -> Tensor:
    """[3, V]: a last word, a stop, a first word. "1.", "St." and "e.g." end no sentence."""
    patterns = (r"""\s?([a-z]{2,}|[A-Z][a-z]{3,})|[a-z]|["”)]""", r"""["”)]?[.!?]["”)]?\s*""", r"\s*\n\s*|\s?[A-Z].*")
    return torch.stack([_matching(pieces, pattern) for pattern in patterns])


def _matching(pieces: Sequence[str], pattern: str) -> Tensor:
    return torch.tensor([match is not None for match in map(re.compile(pattern).fullmatch, pieces)])
