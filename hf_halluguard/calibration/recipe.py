"""What "auto" stands for: the methods and the stopping point that invent least at plain recall."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from hf_halluguard.artifacts.calibration import Calibration
from hf_halluguard.calibration.tuning import FEW_PHOTOS, RECALL_ALLOWED, Trial, Tuner
from hf_halluguard.evaluation import chair
from hf_halluguard.methods.base import Method
from hf_halluguard.methods.contrast import Contrast
from hf_halluguard.methods.savae import SAVAE
from hf_halluguard.methods.steer import Steer
from hf_halluguard.methods.stop import NEVER, Stop, sentence_starts
from hf_halluguard.methods.verify import Verify
from hf_halluguard.runtime.responder import Answer

_TRIAL_TOKENS = 144  # enough to rank recipes
_MARGIN = 2  # standard errors of recall, since most of the photos that place the stop have also trained the recipe
_LEAST_WORDS = 62  # on average, unless plain generation is nearly that short itself
_stop = partial(Stop, reserve=36)  # the tokens of a long sentence
_CONTRAST = Contrast(gamma=1.0, cutoff=0.2, words_only=True)
_RECIPES: Sequence[Sequence[Method]] = (  # each with a stop; the likeliest first
    (Steer(), Verify()),
    (Steer(), _CONTRAST),  # verify cannot run on hybrids
    (SAVAE(), Verify()),
    (SAVAE(), _CONTRAST),
    (SAVAE(),),
)


def choose_recipe(tuner: Tuner, everything: Tuner, calibration: Calibration) -> tuple[list[Method], dict[str, Any]]:
    """Recipes are compared on the tuning photos. The winner's stop is then placed on all, for a closer estimate."""
    calibrated = calibration.config.settings.keys()
    if not tuner.labelled or len(tuner.samples) < FEW_PHOTOS:  # no way to know what stopping early would lose
        methods: list[Method] = [SAVAE(), Verify() if Verify.name in calibrated else replace(_CONTRAST, gamma=0.5)]
        trial = tuner.attempt(methods, calibration)
        return methods if tuner.passes(trial, calibration) else [SAVAE()], tuner.findings([trial])
    candidates = [each for each in _RECIPES if {method.name for method in each} <= calibrated][: tuner.most_trials]
    short = replace(tuner, max_new_tokens=min(_TRIAL_TOKENS, tuner.max_new_tokens))
    trials = [_stopped(short, methods, calibration, margin=0) for methods in candidates]
    for trial in sorted(trials, key=lambda trial: (bool(trial.broke), trial.scores["invented"])):
        # The short trials cannot tell whether a longer text would have kept recall, so the last run decides that.
        if set(trial.broke) <= {"recall"} and tuner.keeps_accuracy(trial, calibration):
            final = _stopped(everything, trial.methods[:-1], calibration, _MARGIN)
            if not final.broke:
                return list(final.methods), tuner.findings(trials) | {"stop": everything.findings([final])}
    return [SAVAE()], tuner.findings(trials)


def _stopped(tuner: Tuner, methods: Sequence[Method], calibration: Calibration, margin: float) -> Trial:
    """The earliest stop that keeps recall, by `margin` standard errors. A stop only cuts, so one run tries them all."""
    lengths = np.arange(tuner.max_new_tokens + 1)
    answers = tuner.describe([*methods, _stop(length=NEVER)], calibration)
    pairs = zip(answers, tuner.samples, strict=True)
    cuts = np.stack([_cut_counts(tuner, answer, sample.present, lengths, calibration) for answer, sample in pairs], 1)
    least_words = min(_LEAST_WORDS, 0.8 * chair.summary(tuner.plain)["words"])

    def is_enough(counts: np.ndarray) -> bool:
        change, error = tuner.changes(counts, tuner.plain)["recall"]
        return change - margin * error >= -RECALL_ALLOWED and chair.summary(counts)["words"] >= least_words

    index = bisect_left(range(len(cuts) - 1), True, key=lambda index: is_enough(cuts[index]))
    return tuner.judge([*methods, _stop(length=index)], cuts[index])


def _cut_counts(
    tuner: Tuner, answer: Answer, present: Any, lengths: np.ndarray, calibration: Calibration
) -> np.ndarray:
    """[lengths, C]."""
    opens = sentence_starts(torch.tensor([answer.tokens]), calibration.tensor("stop.breaks"))[0]
    starts = np.append(opens * torch.arange(len(opens)), np.inf)
    ends, places = np.unique((starts > lengths[:, None]).argmax(1), return_inverse=True)
    decode = tuner.answering.responder.tokenizer.decode
    texts = [decode(answer.tokens[:end], skip_special_tokens=True).strip() for end in ends]
    return chair.count(texts, [present] * len(texts), tuner.vocabulary)[places]
