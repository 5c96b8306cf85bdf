"""VCD (Leng et al.): contrast with the logits of the same prompt under a noised image."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Self

import msgspec
import torch
from torch import Tensor

from hf_halluguard.artifacts.config import Shape
from hf_halluguard.methods.base import Context, Method, Processor, Share, Strength
from hf_halluguard.methods.contrast import ContrastProcessor

_STEPS = 1000


@dataclass(frozen=True)
class VCD(Method):
    name = "vcd"
    defaults = {"alpha": 0.5, "noise_step": 500, "cutoff": 0.1}  # noqa: RUF012

    alpha: Strength | None = None
    noise_step: Annotated[int, msgspec.Meta(ge=0, lt=_STEPS)] | None = None
    cutoff: Share | None = None

    @property
    def needs_whole_prompt(self) -> bool:
        return True

    def start(self, context: Context) -> Processor:
        settings = self.filled(context.calibration)
        return ContrastProcessor(settings.alpha, settings.cutoff, partial(add_noise, step=settings.noise_step))

    @classmethod
    def published(cls, shape: Shape) -> Self:
        return cls(alpha=1.0)

    @classmethod
    def ladder(cls) -> Sequence[Self]:
        return [cls(alpha=0.5), cls(alpha=1.0)]


def add_noise(pixels: Tensor, step: int) -> Tensor:
    """Forward diffusion on a sigmoid schedule. The noise has a seed of its own, so that greedy calls repeat."""
    betas = 1e-5 + (5e-3 - 1e-5) * torch.linspace(-6, 6, _STEPS).sigmoid()
    kept = float((1 - betas[: step + 1]).prod())
    noise = torch.randn(pixels.shape[-3:], generator=torch.Generator().manual_seed(0)).to(pixels)
    noised = kept**0.5 * pixels + (1 - kept) ** 0.5 * noise
    if pixels.ndim < 5:
        return noised
    is_tile = (pixels != 0).any(dim=(-3, -2, -1), keepdim=True)  # models know the tiles that pad a batch by their zeros
    return noised * is_tile
