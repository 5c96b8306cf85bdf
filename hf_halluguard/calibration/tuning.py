"""Choose a method's settings by generating: the best F1 that keeps the text fluent and loses no recall."""

import logging
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from hf_halluguard.artifacts.calibration import Calibration
from hf_halluguard.calibration.samples import Sample
from hf_halluguard.data.vocabulary import Vocabulary
from hf_halluguard.evaluation import chair, text, yes_no
from hf_halluguard.evaluation.answering import Answering, texts
from hf_halluguard.evaluation.benchmark import Item
from hf_halluguard.evaluation.bootstrap import differences
from hf_halluguard.evaluation.pope import Pope, Question, build_questions
from hf_halluguard.evaluation.runner import label_of
from hf_halluguard.methods.base import Method
from hf_halluguard.runtime.responder import Answer

FEW_PHOTOS = 32  # with fewer, the choice falls one step on the weak side
RECALL_ALLOWED = ACCURACY_ALLOWED = 1.0  # points below plain generation's
_LENGTH_KEPT = 0.8  # stands in for recall where there are no labels
_LABELLED_MEASURES = ("invented", "recall", "f1", "chair_i")
_TEXT_MEASURES = ("words", "loops", "repeats", "specifics")
logger = logging.getLogger("hf_halluguard")


def yes_no_questions(samples: Sequence[Sample], pairs: int) -> list[Question]:
    labels: dict[Any, Set[str]] = {sample.item.photo: sample.present for sample in samples if sample.present}
    return build_questions(labels, labels, labels.values(), pairs, ["adversarial"])


@dataclass
class Trial:
    methods: Sequence[Method]
    counts: np.ndarray  # [photos, C], for `chair.measures`
    broke: list[str] = field(default_factory=list)  # the limits

    @property
    def scores(self) -> dict[str, float]:
        return chair.summary(self.counts)


@dataclass(frozen=True)
class Tuner:
    answering: Answering
    samples: Sequence[Sample]
    vocabulary: Vocabulary
    max_new_tokens: int
    most_trials: int | None = None

    @property
    def labelled(self) -> bool:
        return self.samples[0].present is not None

    @cached_property
    def plain(self) -> np.ndarray:
        return self.count([sample.text for sample in self.samples])

    def tune(self, kind: type[Method], calibration: Calibration) -> tuple[Method, dict[str, Any]]:
        ladder = list(islice(self._climb(kind.ladder(), calibration), self.most_trials))
        best, trials = self._strength(ladder, calibration), list(ladder)
        if self.labelled and len(self.samples) >= FEW_PHOTOS:
            left = None if self.most_trials is None else self.most_trials - len(ladder)
            for variant in best.methods[0].variants(calibration)[:left]:
                trials.append(trial := self.attempt([variant], calibration))
                gain, error = self.changes(trial.counts, best.counts)["f1"]
                if (gain > error or best.broke) and self.passes(trial, calibration):
                    best = trial
        if best.broke:
            logger.warning("No setting of %s kept %s within limits, so it gets its weakest.", kind.name, best.broke[0])
        return best.methods[0], self.findings(trials)

    def _climb(self, ladder: Sequence[Method], calibration: Calibration) -> Iterator[Trial]:
        """Up to the first strength that loses fluency. With labels, one failure may be chance."""
        failures = 0
        for method in ladder:
            yield (trial := self.attempt([method], calibration))
            failures += bool(trial.broke)
            if failures > self.labelled:
                return

    def _strength(self, ladder: Sequence[Trial], calibration: Calibration) -> Trial:
        passed = [trial for trial in ladder if not trial.broke]
        if len(self.samples) < FEW_PHOTOS:
            passed = passed[:-1]
        ranked = passed[::-1]  # without labels, the strongest first
        if self.labelled:  # less than a point of F1 is noise
            ranked.sort(key=lambda trial: (-round(trial.scores["f1"]), trial.scores["invented"]))
        return next((trial for trial in ranked if self.passes(trial, calibration)), ladder[0])

    def attempt(self, methods: Sequence[Method], calibration: Calibration) -> Trial:
        return self.judge(methods, self.count([answer.text for answer in self.describe(methods, calibration)]))

    def describe(self, methods: Sequence[Method], calibration: Calibration) -> list[Answer]:
        items, label = [sample.item for sample in self.samples], label_of(methods)
        answers = self.answering.run(
            items, {label: methods}, calibration, f"Trying {label}", max_new_tokens=self.max_new_tokens
        )
        return [answer for (answer,) in answers[label]]

    def count(self, descriptions: Sequence[str]) -> np.ndarray:
        return chair.count(descriptions, [sample.present or set() for sample in self.samples], self.vocabulary)

    def changes(self, counts: np.ndarray, baseline: np.ndarray) -> dict[str, tuple[float, float]]:
        """Each measure's change, and its standard error."""
        ours, theirs, draws = (
            chair.summary(counts),
            chair.summary(baseline),
            differences(chair.measures, counts, baseline),
        )
        return {name: (ours[name] - theirs[name], float(draws[name].std())) for name in ours}

    def judge(self, methods: Sequence[Method], counts: np.ndarray) -> Trial:
        """Repeats must be safely inside their limit. Loops are too rare for that, and must not be clearly outside."""
        change, plain = self.changes(counts, self.plain), chair.summary(self.plain)
        broken = {
            "repeats": change["repeats"][0] + change["repeats"][1] > text.REPEATS_ALLOWED,
            "loops": change["loops"][0] - change["loops"][1] > text.LOOPS_ALLOWED,
            "recall": change["recall"][0] < -RECALL_ALLOWED,
            "length": not self.labelled and change["words"][0] < (_LENGTH_KEPT - 1) * plain["words"],
        }
        return Trial(methods, counts, [name for name, is_broken in broken.items() if is_broken])

    def passes(self, trial: Trial, calibration: Calibration) -> bool:
        """Only a trial that would otherwise win is asked the yes/no questions."""
        return not trial.broke and self.keeps_accuracy(trial, calibration)

    def keeps_accuracy(self, trial: Trial, calibration: Calibration) -> bool:
        """A failure is added to the limits that the trial broke."""
        if not self._pope:
            return True
        counts = self._pope_counts(trial.methods, calibration)
        draws = differences(yes_no.measures, counts, self._plain_pope)["accuracy"]
        if is_worse := draws.mean() + draws.std() < -ACCURACY_ALLOWED:
            trial.broke.append("yes/no accuracy")
        return not is_worse

    @cached_property
    def _pope(self) -> Pope | None:
        questions = yes_no_questions(self.samples, pairs=3)
        return Pope(questions) if questions else None

    @cached_property
    def _plain_pope(self) -> np.ndarray:
        return self._pope_counts(None, None)

    def _pope_counts(self, methods: Sequence[Method] | None, calibration: Calibration | None) -> np.ndarray:
        assert self._pope is not None
        items: Sequence[Item] = self._pope.items
        answers = self.answering.run(items, {"": methods}, calibration, "Asking yes or no", max_new_tokens=4)
        return self._pope.count_by_photo(texts(answers[""]))

    def findings(self, trials: Sequence[Trial]) -> dict[str, Any]:
        def rounded(scores: dict[str, float]) -> dict[str, float]:
            return {name: round(scores[name], 1) for name in _LABELLED_MEASURES * self.labelled + _TEXT_MEASURES}

        rows = [
            {"settings": label_of(each.methods), "scores": rounded(each.scores), "broke": each.broke} for each in trials
        ]
        return {"tuning_photos": len(self.samples), "plain": rounded(chair.summary(self.plain)), "trials": rows}
