"""Gradient descent on one small tensor, with the model frozen."""

import logging
import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_halluguard.progress import track
from hf_halluguard.runtime.processes import shared_map

logger = logging.getLogger("hf_halluguard")

_MOST_ASIDE = 24  # photos, and at most a tenth of them
_RUNAWAY = 50.0  # a rise of the loss that no batch of harder examples explains


def train[Example](
    initial: Tensor,
    loss: Callable[[Tensor, Example], Tensor],
    by_photo: Sequence[Sequence[Example]],
    rate: float,
    step_size: int,
    description: str,
) -> tuple[Tensor, dict[str, Any]]:
    """One epoch of AdamW. The result is kept only if it lowers the loss on photos set aside."""
    groups = random.Random(0).sample(by_photo, len(by_photo))
    count = min(_MOST_ASIDE, len(groups) // 10)
    aside, examples = ([example for group in part for example in group] for part in (groups[:count], groups[count:]))
    value, good = initial.clone(), initial.clone()
    optimizer = torch.optim.AdamW([value], rate, weight_decay=0)
    starts, first_loss, diverged = range(0, len(examples), step_size), None, False
    for start in track(starts, description):
        mean_loss, value.grad = mean_gradient(loss, value, examples[start : start + step_size])
        first_loss = mean_loss if first_loss is None else first_loss
        if diverged := not (value.grad.isfinite().all() and mean_loss < first_loss + _RUNAWAY):
            logger.warning("%s: the loss diverged to %.3g, so the last good values are kept.", description, mean_loss)
            break
        good = value.clone()
        optimizer.param_groups[0]["lr"] = rate * min(1, 2 * (1 - start / len(examples)))
        optimizer.step()
    result, findings = good if diverged else value.clone(), {"examples": len(examples), "diverged": diverged}
    if not aside:
        return result, findings
    before, after = (sum(shared_map(partial(_measured, loss, each), aside)) / len(aside) for each in (initial, result))
    if not after < before:
        logger.warning("%s did not help on the photos set aside, so its result is not used.", description)
    return result if after < before else initial, findings | {"loss_aside": [round(before, 4), round(after, 4)]}


def mean_gradient[Example](
    loss: Callable[[Tensor, Example], Tensor],
    value: Tensor,
    examples: Sequence[Example],
    description: str | None = None,
) -> tuple[Tensor, Tensor]:
    """The mean loss, and its gradient in `value`."""
    losses, gradients = zip(*shared_map(partial(_gradient, loss, value), examples, description), strict=True)
    return torch.stack(losses).mean(0), torch.stack(gradients).mean(0)


@torch.enable_grad()
def _gradient[Example](
    loss: Callable[[Tensor, Example], Tensor], value: Tensor, example: Example
) -> tuple[Tensor, Tensor]:
    value = value.detach().requires_grad_()
    result = loss(value, example)
    return result.detach().cpu(), torch.autograd.grad(result, value)[0]


@torch.no_grad()
def _measured[Example](loss: Callable[[Tensor, Example], Tensor], value: Tensor, example: Example) -> float:
    return float(loss(value, example))
