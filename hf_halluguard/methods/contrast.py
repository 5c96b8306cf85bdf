"""Contrast: prefer the tokens that the image makes more likely than the text alone does."""

import math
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
        self.gamma, self.companion = gamma, companion
        self.log_cutoff = math.log(cutoff) if cutoff else -math.inf

    def edit_logits(self, logits: Tensor, choice: Choice) -> Tensor:
        assert self.companion is not None
        seeing = log_probabilities(choice.logits)
        contrasted = logits + self.gamma * (seeing - log_probabilities(choice.companions[self.companion]))
        plausible = seeing >= seeing.amax(-1, keepdim=True) + self.log_cutoff
        return torch.where(plausible, contrasted, logits - IMPLAUSIBLE)


class WordContrastProcessor(ContrastProcessor):
    """The same among the plausible words alone. The best keeps the best word's logit, and other tokens keep theirs."""

    def __init__(self, gamma: float, cutoff: float, words: Tensor) -> None:
        super().__init__(gamma, cutoff)
        self.words = words

    def edit_logits(self, logits: Tensor, choice: Choice) -> Tensor:
        seeing, tokens = choice.logits.topk(min(_CANDIDATES, len(self.words)))
        eligible = self.words[tokens] & (seeing >= seeing[:, :1] + self.log_cutoff)
        before = logits.gather(1, tokens)
        after = before + self.gamma * (
            seeing - choice.companions[BLIND].gather(1, tokens).float().clamp(min=-IMPLAUSIBLE)
        )
        best_before, best_after = (
            torch.where(eligible, each, -IMPLAUSIBLE).amax(-1, keepdim=True) for each in (before, after)
        )
        return logits.scatter(1, tokens, torch.where(eligible, after - best_after + best_before, before))
