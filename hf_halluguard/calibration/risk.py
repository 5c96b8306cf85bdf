"""The monitor's probe, fitted on true against false first mentions."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from hf_halluguard.calibration.probes import fit_probe
from hf_halluguard.calibration.recording import Recorder
from hf_halluguard.calibration.samples import Sample
from hf_halluguard.methods.monitor import centred, log_odds
from hf_halluguard.runtime.forcing import ForcedAnswer
from hf_halluguard.runtime.processes import shared_map
from hf_halluguard.runtime.responder import Responder

LEAST_MENTIONS = 10  # true ones, and as many false
_RIDGE_A_FEATURE, _POSITION_RIDGE = 0.4, 10.0


def can_fit_risk(samples: Sequence[Sample]) -> bool:
    truths = [truth for sample in samples for truth in sample.first_mentions.values()]
    return min(truths.count(True), truths.count(False)) >= LEAST_MENTIONS


def fit_risk(responder: Responder, samples: Sequence[Sample]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    samples = [sample for sample in samples if sample.first_mentions]
    features = torch.cat(shared_map(partial(mention_features, responder), samples, "Fitting risk"))
    is_false = torch.tensor([not truth for sample in samples for truth in sample.first_mentions.values()])
    ridge = torch.full((features.shape[1],), _RIDGE_A_FEATURE * features.shape[1])
    ridge[-1] = _POSITION_RIDGE
    weights = fit_probe(features, is_false, ridge)
    tensors = {"monitor.heads": weights[:-2].view(2, -1), "monitor.position_and_bias": weights[-2:]}
    return tensors, {"first_mentions": len(is_false), "false_mentions": int(is_false.sum())}


@torch.no_grad()
def mention_features(responder: Responder, sample: Sample) -> Tensor:
    """[first mentions, 2 × heads + 1]: attention while choosing the token, after reading it, and its position."""
    places = torch.tensor(list(sample.first_mentions))
    forced = ForcedAnswer(responder, sample.chat, sample.tokens[: int(places[-1]) + 2])
    recorder = Recorder(responder.layout, forced.prompt.image)
    forced.logits(recorder)
    steps = pad(centred(log_odds(torch.cat(list(recorder.masses.values())))), (0, 1)).T
    return torch.cat([steps[places], steps[places + 1], places.log1p()[:, None]], dim=1)
