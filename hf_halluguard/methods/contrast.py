"""Contrast: prefer the tokens that the image makes more likely than the text alone does."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from hf_halluguard.methods.base import (
    BLIND,
    Choice,
    CompanionKind,
    Context,
    Method,
    Processor,
    Share,
    Strength,
    log_probabilities,
)
from hf_halluguard.methods.plausible import is_plausible, reordered

# Finite, so that a user's constraint that bans every plausible token still finds the next best one.
IMPLAUSIBLE = 1e4
_CANDIDATES = 32


@dataclass(frozen=True)
class Contrast(Method):
    name = "contrast"
    defaults = {"gamma": 0.5, "cutoff": 0.1, "words_only": False}  # noqa: RUF012

    gamma: Strength | None = None
    cutoff: Share | None = None
    words_only: bool | None = None  # True only reorders lower-case words, and so invents no names or numbers

    @property
    def needs_calibration(self) -> bool:
        return bool(self.words_only)

    def start(self, context: Context) -> Processor:
        settings = self.filled(context.calibration)
        if settings.words_only:
            words = context.tensor("contrast.words", context.shape.vocab_size)
            return WordContrastProcessor(settings.gamma, settings.cutoff, words)
        return ContrastProcessor(settings.gamma, settings.cutoff)

    @classmethod
    def ladder(cls) -> Sequence[Self]:
        return [cls(gamma=gamma) for gamma in (0.25, 0.5, 1.0)]


class ContrastProcessor(Processor):
    """z + γ·(log p − log p_companion), among tokens with at least `cutoff` of the top probability."""

    def __init__(self, gamma: float, cutoff: float, companion: CompanionKind = BLIND) -> None:
        super().__init__()
        self.gamma, self.cutoff, self.companion = gamma, cutoff, companion

    def edit_logits(self, logits: Tensor, choice: Choice) -> Tensor:
        assert self.companion is not None
        seeing = log_probabilities(choice.logits)
        contrasted = logits + self.gamma * (seeing - log_probabilities(choice.companions[self.companion]))
        return torch.where(is_plausible(seeing, self.cutoff), contrasted, logits - IMPLAUSIBLE)


class WordContrastProcessor(ContrastProcessor):
    """The same among the plausible words alone."""

    def __init__(self, gamma: float, cutoff: float, words: Tensor) -> None:
        super().__init__(gamma, cutoff)
        self.words = words

    def edit_logits(self, logits: Tensor, choice: Choice) -> Tensor:
        seeing, tokens = choice.logits.topk(min(_CANDIDATES, len(self.words)))
        blind = choice.companions[BLIND].gather(1, tokens).float().clamp(min=-IMPLAUSIBLE)
        eligible = self.words[tokens] & is_plausible(seeing, self.cutoff)
        return reordered(logits, tokens, eligible, self.gamma * (seeing - blind))
