"""Logit edits stay among the tokens that the model itself finds plausible, which keeps the text fluent."""

import math

import torch
from torch import Tensor


def is_plausible(logits: Tensor, cutoff: float) -> Tensor:
    """Whether each token has at least `cutoff` of the top probability."""
    return logits >= logits.amax(-1, keepdim=True) + (math.log(cutoff) if cutoff else -math.inf)


def reordered(logits: Tensor, tokens: Tensor, eligible: Tensor, bonuses: Tensor) -> Tensor:
    """Bonuses for the eligible among `tokens` [R, N]. Their best logit stays, so the others neither gain nor lose."""
    before = logits.gather(1, tokens)
    after = before + bonuses
    best_before, best_after = (
        torch.where(eligible, each, -torch.inf).amax(-1, keepdim=True) for each in (before, after)
    )
    return logits.scatter(1, tokens, torch.where(eligible, after - best_after + best_before, before))
