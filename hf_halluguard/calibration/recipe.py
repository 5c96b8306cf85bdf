"""What "auto" stands for: the attention edit, contrast and stopping point that invent least at plain recall."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from hf_halluguard.artifacts.calibration import Calibration
from hf_halluguard.calibration.tuning import FEW_PHOTOS, RECALL_ALLOWED, Trial, Tuner
from hf_halluguard.evaluation import chair
from hf_halluguard.methods.base import Method
from hf_halluguard.methods.contrast import Contrast
from hf_halluguard.methods.gains import Gains
from hf_halluguard.methods.savae import SAVAE
from hf_halluguard.methods.stop import Stop, dependence
from hf_halluguard.runtime.responder import Answer

_TRIAL_TOKENS = 128  # a useful stop lies within these, so trials need no more
_THRESHOLDS = np.geomspace(0.01, 10, 120).round(4)
_LEAST_WORDS = 62  # on average, unless plain generation is nearly that short itself
_CONTRAST = Contrast(gamma=1.0, cutoff=0.2, words_only=True)


def choose_recipe(tuner: Tuner, everything: Tuner, calibration: Calibration) -> tuple[list[Method], dict[str, Any]]:
    """Recipes are compared on the tuning photos. The winner's stop is then placed on all, for a closer estimate."""
    if not tuner.labelled or len(tuner.samples) < FEW_PHOTOS:  # no way to know what stopping early would lose
        methods = [SAVAE(), replace(_CONTRAST, gamma=0.5)]
        trial = tuner.judge(
            methods, tuner.count([each.text for each in tuner.describe(methods, calibration, tuner.max_new_tokens)])
        )
        return methods[: 1 if trial.broke else 2], tuner.findings([trial])
    attention: list[Method] = [Gains(), SAVAE()] if Gains.name in calibration.config.settings else [SAVAE()]
    candidates = [[edit, *more] for edit in attention for more in ([_CONTRAST], [])][: tuner.most_trials]
    trials = [_stopped(tuner, methods, calibration, margin=0) for methods in candidates]
    for trial in sorted(trials, key=lambda trial: trial.scores["invented"]):
        if (
            tuner.passes(trial, calibration)
            and not (final := _stopped(everything, trial.methods[:-1], calibration, 1)).broke
        ):
            return list(final.methods), tuner.findings(trials) | {"stop": everything.findings([final])}
    return [SAVAE()], tuner.findings(trials)


def _stopped(tuner: Tuner, methods: Sequence[Method], calibration: Calibration, margin: float) -> Trial:
    """The earliest stop that keeps recall, by `margin` standard errors. A stop only cuts, so one run tries them all."""
    answers = tuner.describe([*methods, Stop(threshold=0)], calibration, min(_TRIAL_TOKENS, tuner.max_new_tokens))
    cuts = [
        _cut_counts(tuner, answer, sample.present, calibration)
        for answer, sample in zip(answers, tuner.samples, strict=True)
    ]
    least_words = min(_LEAST_WORDS, 0.8 * chair.summary(tuner.plain)["words"])
    for index in reversed(range(len(_THRESHOLDS))):
        counts = np.stack([each[index] for each in cuts])
        if chair.summary(counts)["words"] >= least_words:
            change, error = tuner.changes(counts, tuner.plain)["recall"]
            if change - margin * error >= -RECALL_ALLOWED:
                break
    return tuner.judge([*methods, Stop(threshold=_THRESHOLDS[index])], counts)


def _cut_counts(tuner: Tuner, answer: Answer, present: Any, calibration: Calibration) -> np.ndarray:
    """[thresholds, C]."""
    sensitivities, breaks = torch.tensor([answer.traces["sensitivity"]]), calibration.tensor("stop.breaks")
    left = np.append(dependence(torch.tensor([answer.tokens]), sensitivities, breaks)[0], -1)
    lengths, places = np.unique((left < _THRESHOLDS[:, None]).argmax(1), return_inverse=True)
    decode = tuner.answering.responder.tokenizer.decode
    texts = [decode(answer.tokens[:length], skip_special_tokens=True).strip() for length in lengths]
    return chair.count(texts, [present] * len(texts), tuner.vocabulary)[places]
