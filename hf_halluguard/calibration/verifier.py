"""The probe of `verify`: from a word's state after the image, whether the word fits that image."""

import random
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hf_halluguard.artifacts.calibration import Calibration
from hf_halluguard.calibration.probes import fit_probe
from hf_halluguard.calibration.samples import Sample
from hf_halluguard.methods.base import Aside, Context, Method, Processor
from hf_halluguard.methods.verify import Verify, verified_layer, word_features
from hf_halluguard.runtime.processes import shared_map
from hf_halluguard.runtime.responder import Responder

LEAST_PHOTOS = 32
_CUE = "There is a"
_SURVEY = _CUE + ", and the, with a, on the"  # what the model expects along this covers most of a description's nouns
_OWN_WORDS = 16  # a description's first ones, which are seldom invented
_RIDGE_A_FEATURE = 2.0
_PHOTOS_A_PASS = 4


def can_fit_verifier(samples: Sequence[Sample], checkable: Tensor) -> bool:
    """Whether enough photos have both a word of their own and another's."""
    return sum(len(set(fits.values())) == 2 for fits in word_examples(samples, checkable, {})) >= LEAST_PHOTOS


def fit_verifier(
    responder: Responder, samples: Sequence[Sample], checkable: Tensor, categories: Mapping[int, str]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """`checkable` [V] marks the words that are ever checked, and `categories` names those that are objects."""
    question, ends = samples[0].item.questions[0], responder.layout.end_token_ids
    cue, survey = (
        torch.tensor([token for token in responder.answer_tokens(question, text) if token not in ends])
        for text in (_CUE, _SURVEY)
    )
    examples = word_examples(samples, checkable, categories)

    def features(start: int) -> Tensor:
        some = examples[start : start + _PHOTOS_A_PASS]
        words = pad_sequence([torch.tensor([*each], dtype=torch.long) for each in some], batch_first=True)
        rows = _run(responder, samples[start : start + _PHOTOS_A_PASS], partial(_Reading, cue, words)).features
        return torch.cat([row[: len(each)] for row, each in zip(rows, some, strict=True)])

    found = torch.cat(shared_map(features, range(0, len(samples), _PHOTOS_A_PASS), "Fitting verify"))
    fits = torch.tensor([fit for each in examples for fit in each.values()])
    weights = fit_probe(found, fits, _RIDGE_A_FEATURE * found.shape[1])
    tensors = {"verify.weights": weights, "verify.cue": cue, "verify.survey": survey, "verify.words": checkable}
    return tensors, {"words": len(fits), "fitting_words": int(fits.sum())}


def word_examples(samples: Sequence[Sample], checkable: Tensor, categories: Mapping[int, str]) -> list[dict[int, bool]]:
    """For each photo, tokens and whether they fit: its own words do, others' words do not, and labels overrule both."""
    chance, is_checkable = random.Random(0), checkable.tolist()
    said = [[token for token in dict.fromkeys(sample.tokens) if is_checkable[token]] for sample in samples]
    pool = [token for words in said for token in words[:_OWN_WORDS]]
    names = defaultdict(list)  # each as often as it is used, so that a rare synonym seldom stands for its object
    for token in chain(*said):
        if token in categories:
            names[categories[token]].append(token)
    examples = []
    for sample, words in zip(samples, said, strict=True):
        others = [token for token in chance.sample(pool, min(len(pool), 4 * _OWN_WORDS)) if token not in words]
        fits = dict.fromkeys(words[:_OWN_WORDS], True) | dict.fromkeys(others[:_OWN_WORDS], False)
        if sample.present is not None:
            objects = [*(fits.keys() & categories.keys()), *map(chance.choice, names.values())]
            fits |= {token: categories[token] in sample.present for token in objects}
        examples.append(fits)
    return examples


def verified_bonuses(
    responder: Responder, samples: Sequence[Sample], calibration: Calibration, tokens: Sequence[int]
) -> Tensor:
    """[samples, tokens]: what verify adds to these tokens' logits."""

    def bonuses(start: int) -> Tensor:
        processor = _run(
            responder, samples[start : start + _PHOTOS_A_PASS], Verify(descriptions_only=False).start, calibration
        )
        return processor.bonuses[:, tokens].cpu()

    return torch.cat(shared_map(bonuses, range(0, len(samples), _PHOTOS_A_PASS), "Verifying"))


class _Reading(Processor):
    reads_aside = True

    def __init__(self, cue: Tensor, words: Tensor, context: Context) -> None:
        super().__init__()
        self.cue, self.words, self.layer = cue, words, verified_layer(context.shape.layers)

    def read_aside(self, aside: Aside) -> None:
        self.features = word_features(aside, self.cue, self.words, self.layer)


def _run(
    responder: Responder,
    samples: Sequence[Sample],
    start: Callable[[Context], Processor],
    calibration: Calibration | None = None,
) -> Any:
    """The processor, once a real call of generate has taken it through the prompts."""
    started = []

    class Started(Method):
        name, uses_calibration = "aside", False

        def start(self, context: Context) -> Processor:
            started.append(start(context))
            return started[0]

    responder.batch([sample.chat for sample in samples]).answer(Started(), calibration, max_new_tokens=1)
    return started[0]
