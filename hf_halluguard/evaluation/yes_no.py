"""Reading and scoring answers to yes/no questions."""

from collections.abc import Sequence

import numpy as np

from hf_halluguard.evaluation.bootstrap import ratio
from hf_halluguard.evaluation.text import words

MAX_NEW_TOKENS = 16


def read_verdict(reply: str) -> bool | None:
    """The first sentence's first yes or no; else a denial such as "isn't"; None if it says neither."""
    sentence = words(reply.strip().split(".")[0])
    if explicit := [word for word in sentence if word in ("yes", "no")]:
        return explicit[0] == "yes"
    return False if any(word == "not" or word.endswith("n't") for word in sentence) else None


def count(said: Sequence[bool], truth: Sequence[bool]) -> np.ndarray:
    """[questions, C]: what `measures` sums."""
    return np.array(
        [(1, ours == right, ours and right, ours, right) for ours, right in zip(said, truth, strict=True)], float
    )


def measures(sums: np.ndarray) -> dict[str, np.ndarray]:
    questions, correct, hits, said, true = sums.T
    return {
        "accuracy": ratio(correct, questions),
        "precision": ratio(hits, said),
        "recall": ratio(hits, true),
        "f1": ratio(2 * hits, said + true),
        "yes": ratio(said, questions),
    }


def summary(counts: np.ndarray) -> dict[str, float]:
    return {name: float(value) for name, value in measures(counts.sum(0)).items()}
