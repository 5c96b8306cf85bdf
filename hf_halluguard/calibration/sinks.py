"""Attention sinks, known by the few meaningless tokens that the logit lens reads in them (SAVAE's Algorithm 1)."""

from collections import Counter
from collections.abc import Callable

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

SINK_VOCABULARY_SIZE = 10
_FEWEST_TO_SMOOTH = 12  # scores; among fewer, a valley may be one score wide
_DEPTH = 0.5  # a valley is at most this share of the lower peak beside it
_LEAST_MASS = 0.05  # on each side of it


def sink_vocabulary(trajectories: Tensor, weights: Tensor, is_meaningful: Callable[[int], bool]) -> Tensor:
    """Ŝ: the commonest lens tokens that mean nothing. Trajectories [N, L] count `weights` [N] times."""
    counts = Counter(trajectories.repeat_interleave(weights, dim=0).flatten().tolist())
    vacuous = (token for token, _ in counts.most_common() if not is_meaningful(token))
    return torch.tensor(
        [token for token, _ in zip(vacuous, range(SINK_VOCABULARY_SIZE), strict=False)], dtype=torch.long
    )


def fixation(trajectories: Tensor, vocabulary: Tensor) -> Tensor:
    """[N]: in how many layers each image token reads as a token of Ŝ."""
    return torch.isin(trajectories, vocabulary).sum(-1)


def find_valley(histogram: np.ndarray) -> int | None:
    """τ, or None unless the scores gather at both ends of their range with a clear dip between."""
    reach = int(len(histogram) >= _FEWEST_TO_SMOOTH)
    smooth = sliding_window_view(np.pad(histogram, reach, mode="edge"), 2 * reach + 1).mean(1)
    third = max(1, len(smooth) // 3)
    low_peak, high_peak = int(smooth[:third].argmax()), len(smooth) - third + int(smooth[-third:].argmax())
    between = smooth[third : high_peak + 1]  # a dip just after a spike at 0 is no U
    floor = np.flatnonzero(between == between.min())
    valley = third + int(floor[len(floor) // 2])
    depth = min(smooth[low_peak], smooth[high_peak]) - smooth[valley]
    is_deep = smooth[valley] <= _DEPTH * (smooth[valley] + depth) and depth > 2 * np.sqrt(smooth[valley] + 1)
    smaller_side = min(histogram[:valley].sum(), histogram[valley:].sum())
    return valley if is_deep and smaller_side >= _LEAST_MASS * histogram.sum() else None
