"""Logistic probes."""

import torch
from torch import Tensor

_NEWTON_STEPS = 12


def fit_probe(features: Tensor, labels: Tensor, ridge: float | Tensor) -> Tensor:
    """[F + 1]: weights for features [N, F], then the bias. The ridge acts on features scaled to unit spread."""
    features = features.double().cpu()
    mean, spread = features.mean(0), features.std(0).clamp(min=1e-6)
    inputs = torch.cat([(features - mean) / spread, features.new_ones(len(features), 1)], dim=1)
    penalty = torch.cat([ridge * torch.ones_like(mean), mean.new_full((1,), 1e-2)])
    weights = torch.zeros_like(penalty)
    for _ in range(_NEWTON_STEPS):
        predicted = (inputs @ weights).sigmoid()
        gradient = inputs.T @ (predicted - labels.double()) + penalty * weights
        weights -= torch.linalg.solve(inputs.T * (predicted * (1 - predicted)) @ inputs + penalty.diag(), gradient)
    slopes = weights[:-1] / spread
    return torch.cat([slopes, weights[-1:] - slopes @ mean]).float()
