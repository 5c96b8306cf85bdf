"""Paired bootstrap intervals over photos."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

_DRAWS = 2000
Measures = Callable[[np.ndarray], Mapping[str, np.ndarray]]  # summed counts [..., C] -> measures [...]


def differences(measures: Measures, ours: np.ndarray, theirs: np.ndarray) -> dict[str, np.ndarray]:
    """Ours minus theirs in each resample of the photos, from counts [photos, C]."""
    weights = np.random.default_rng(0).multinomial(len(ours), np.full(len(ours), 1 / len(ours)), _DRAWS)
    first, second = measures(weights @ ours), measures(weights @ theirs)
    return {name: first[name] - second[name] for name in first}


def intervals(
    measures: Measures, ours: np.ndarray, theirs: np.ndarray, names: Sequence[str], label: str = "change"
) -> dict[str, float]:
    """The ends of the 95% interval of each named difference."""
    draws = differences(measures, ours, theirs)
    ends = {"low": 2.5, "high": 97.5}
    return {
        f"{name}_{label}_{end}": float(np.percentile(draws[name], at)) for name in names for end, at in ends.items()
    }


def ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """In percent, and 0 of nothing."""
    return 100 * part / np.where(whole, whole, 1)
