"""How well the risk score tells false first mentions from true ones."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

import numpy as np

from hf_halluguard.evaluation.benchmark import Scores
from hf_halluguard.evaluation.chair import Chair
from hf_halluguard.runtime.responder import Answer
from hf_halluguard.runtime.tokens import DEFAULT_THRESHOLD, decoded_with_ends


def score_risk(benchmark: Chair, answers: Sequence[Answer], tokenizer: Any) -> Scores:
    """In percent, beside token probability and position alone. Empty unless there are mentions of both kinds."""
    rows = []
    for answer, present in zip(answers, benchmark.present, strict=True):
        text, ends = decoded_with_ends(tokenizer, answer.tokens)
        for mention in benchmark.vocabulary.first_mentions(text):
            token = bisect_right(ends, mention.start)
            scores = answer.traces["risk"][token], -answer.traces["confidence"][token], token
            rows.append((mention.category not in present, *scores))
    table = np.array(rows, dtype=float).reshape(-1, 4)
    false, true = table[table[:, 0] == 1, 1:].T, table[table[:, 0] == 0, 1:].T
    if not false.size or not true.size:
        return {}
    names = ("risk_auroc", "probability_auroc", "position_auroc")
    return {name: 100 * auroc(*pair) for name, *pair in zip(names, false, true, strict=True)} | {
        "false_flagged": 100 * float((false[0] >= DEFAULT_THRESHOLD).mean()),
        "true_flagged": 100 * float((true[0] >= DEFAULT_THRESHOLD).mean()),
    }


def auroc(positives: np.ndarray, negatives: np.ndarray) -> float:
    """The chance that a positive scores above a negative, with ties as half."""
    below, not_above = (np.sort(negatives).searchsorted(positives, side) for side in ("left", "right"))
    return float((below + not_above).mean() / 2 / len(negatives))
