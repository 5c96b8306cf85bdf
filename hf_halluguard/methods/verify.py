"""Verify: show the model the words that it may want, one by one, and prefer those that it then finds in the image."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from hf_halluguard.errors import HalluGuardError
from hf_halluguard.methods.base import Aside, Choice, Context, Count, Method, Processor, Share, Strength
from hf_halluguard.methods.plausible import is_plausible, reordered
from hf_halluguard.methods.request import guarded_rows

# In log-odds that a word fits the image: where its bonus turns positive, and where that stops growing.
_THRESHOLD, _CERTAIN = 0.5, 2.5
_CANDIDATES = 20


@dataclass(frozen=True)
class Verify(Method):
    name = "verify"
    defaults = {"strength": 1.5, "words": 256, "cutoff": 0.05, "descriptions_only": True}  # noqa: RUF012

    strength: Strength | None = None
    words: Count | None = None  # how many are checked for each image
    cutoff: Share | None = None
    descriptions_only: bool | None = None

    @property
    def needs_calibration(self) -> bool:
        return True

    def start(self, context: Context) -> Processor:
        if len(context.attention_layers) < context.shape.layers:
            raise HalluGuardError("verify needs attention in every layer, and this model has recurrent ones.")
        settings = self.filled(context.calibration)
        rows = guarded_rows(context, self.name, settings.descriptions_only)
        if not rows.any():
            return Processor()
        return VerifyProcessor(settings.strength * rows[:, None], settings.words, settings.cutoff, context)


class VerifyProcessor(Processor):
    reads_aside = True

    def __init__(self, strengths: Tensor, count: int, cutoff: float, context: Context) -> None:
        super().__init__()
        self.strengths, self.count, self.cutoff = strengths, count, cutoff
        self.layer = verified_layer(context.shape.layers)
        self.survey, self.cue = context.tensor("verify.survey", -1), context.tensor("verify.cue", -1)
        self.checkable = context.tensor("verify.words", context.shape.vocab_size)
        self.weights = context.tensor("verify.weights", context.shape.hidden_size + 1)
        self.bonuses = torch.empty(0)  # [R, V]

    def read_aside(self, aside: Aside) -> None:
        vocabulary = self.checkable.nonzero()[:, 0]
        wanted = aside.logits(self.survey)[:, len(self.cue) - 1 :, vocabulary]
        wanted = wanted.float().softmax(-1).sum(1)
        words = vocabulary[wanted.topk(min(self.count, len(vocabulary))).indices]
        fits = word_features(aside, self.cue, words, self.layer) @ self.weights[:-1] + self.weights[-1]
        fits = fits.new_zeros(len(words), len(self.checkable)).scatter(1, words, fits)  # even odds for the rest
        bonuses = (fits.clamp(max=_CERTAIN) - _THRESHOLD) * self.checkable
        self.bonuses = self.strengths * bonuses.repeat_interleave(len(self.strengths) // len(words), dim=0)

    def edit_logits(self, logits: Tensor, choice: Choice) -> Tensor:
        top, tokens = logits.topk(min(_CANDIDATES, logits.shape[1]))
        bonuses = self.bonuses.gather(1, tokens)
        is_said = (tokens[:, :, None] == choice.tokens[:, None]).any(-1)  # a second bonus would make it repeat
        bonuses = torch.where(is_said, bonuses.clamp(max=0), bonuses)
        return reordered(logits, tokens, is_plausible(top, self.cutoff), bonuses)


def word_features(aside: Aside, cue: Tensor, words: Tensor, layer: int) -> Tensor:
    return normalize(aside.states(cue, words, layer).float(), dim=-1)


def verified_layer(layers: int) -> int:
    """By then the word has met the image, and the state has not yet turned to the next word."""
    return (layers - 1) * 3 // 5
