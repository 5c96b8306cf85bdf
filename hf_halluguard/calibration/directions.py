"""TLVS's first step: the direction in which image-dependent words differ, and the gate's μ and σ."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hf_halluguard.calibration.recording import Record
from hf_halluguard.methods.tlvs import GATE_OFFSET

NORM_SHARE = 0.01  # λ = 1 adds this share of a layer's typical residual norm


def fit_directions(records: Sequence[Record], absolute: bool) -> dict[str, Tensor]:
    """With `absolute`, λ is a length, as in the paper."""
    directions = principal_directions(torch.stack([record.difference for record in records], dim=1))
    scales = steering_scales(records)
    median, high = torch.cat([record.sensitivity for record in records]).quantile(torch.tensor([0.5, 0.9]))
    return {
        "tlvs.directions": directions,
        "tlvs.vectors": directions,
        "tlvs.scales": torch.ones_like(scales) if absolute else scales,
        "tlvs.gate": torch.stack([median, (high - median) / GATE_OFFSET]),
    }


def steering_scales(records: Sequence[Record]) -> Tensor:
    """[L, 1]."""
    return NORM_SHARE * torch.stack([record.norms for record in records]).median(0).values[:, None]


def principal_directions(differences: Tensor) -> Tensor:
    """[L, photos, D] -> [L, D]. Uncentred, because the mean difference is the very thing that is wanted."""
    first = torch.linalg.svd(differences, full_matrices=False).Vh[:, 0]
    return torch.where((first * differences.mean(1)).sum(-1, keepdim=True) < 0, -first, first)
