"""SAVAE's calibration: the sinks, then each head's attention on the rest of the image (Algorithm 2)."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hf_halluguard.calibration.recording import Record, Recorder
from hf_halluguard.calibration.samples import Sample
from hf_halluguard.calibration.sinks import find_valley, fixation, sink_vocabulary
from hf_halluguard.errors import HalluGuardError
from hf_halluguard.evaluation.text import words
from hf_halluguard.methods.savae import default_top_k, top_heads
from hf_halluguard.runtime.forcing import ForcedAnswer
from hf_halluguard.runtime.processes import shared_map
from hf_halluguard.runtime.responder import Responder

logger = logging.getLogger("hf_halluguard")


def fit_heads(
    responder: Responder,
    samples: Sequence[Sample],
    records: Sequence[Record],
    sink_tokens: Sequence[int] | None = None,
    tau: int | None = None,
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The artifact's tensors, and findings for its config."""
    layout, decode = responder.layout, responder.tokenizer.decode
    object_tokens = sum(len(record.object_tokens) for record in records)
    if not object_tokens:
        raise HalluGuardError(
            "No description names an annotated object; use more photos, or leave the annotations out."
        )
    trajectories = torch.cat([record.trajectories for record in records])
    weights = torch.cat([record.times_attended for record in records])
    spoken = {word for sample in samples for word in words(sample.text) if word.isalpha()}
    vocabulary = (
        sink_vocabulary(trajectories, weights, lambda token: decode([token]).strip().lower() in spoken)
        if sink_tokens is None
        else torch.tensor(sink_tokens, dtype=torch.long)
    )
    histogram = fixation(trajectories, vocabulary).bincount(weights.double(), layout.shape.layers + 1).long()
    tau = tau or find_valley(histogram.numpy())

    on_image = torch.stack([record.image_attention for record in records]).sum(0) / object_tokens
    on_mentions = torch.cat([record.mention_attention for record in records])
    on_sinks, vasr, mention_sinks = map(torch.zeros_like, (on_image, on_image, on_mentions))
    places = []
    if tau is None:
        logger.info("The fixation scores have no valley, so no image token is marked as a sink.")
    else:
        pairs = list(zip(samples, records, strict=True))
        found = shared_map(lambda pair: _sink_attention(responder, *pair, vocabulary, tau), pairs, "Finding sinks")
        on_sinks, vasr = (torch.stack([each[part] for each in found]).sum(0) / object_tokens for part in (0, 1))
        mention_sinks = torch.cat([each[2] for each in found])
        places = torch.cat([each[3] for each in found]).bincount().tolist()

    nvar = (on_image - on_sinks).clamp(min=0)
    nvar[[layer not in layout.attention_layers for layer in range(len(nvar))]] = -1
    layers, heads = top_heads(nvar, default_top_k(nvar)).T
    is_true = torch.tensor([truth for sample in samples for truth in sample.first_mentions.values()], dtype=torch.bool)
    mentions = torch.stack([on_mentions - mention_sinks, mention_sinks / on_mentions.clamp(min=1e-9)], dim=1)
    mentions = mentions[..., layers, heads].mean(-1)  # [first mentions, (NVAR, VASR)] over the best heads
    tensors = {
        "savae.nvar": nvar,
        "savae.vasr": vasr,
        "savae.sink_vocabulary": vocabulary,
        "savae.tau": torch.tensor(tau or layout.shape.layers + 1),  # more than any score: no sinks
        "report.fixation_histogram": histogram,
        "report.true_mentions": mentions[is_true],
        "report.false_mentions": mentions[~is_true],
        "report.sink_places": torch.tensor(places, dtype=torch.long),
    }
    return tensors, {
        "object_tokens": object_tokens,
        "sink_vocabulary": [decode([each]) for each in vocabulary],
        "tau": tau,
    }


@torch.no_grad()
def _sink_attention(
    responder: Responder, sample: Sample, record: Record, vocabulary: Tensor, tau: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Attention on sinks and its share, [L, H] summed over object tokens; that of each first mention; the sinks."""
    forced, objects = ForcedAnswer(responder, sample.chat, sample.tokens), len(record.object_tokens)
    recorder = Recorder(responder.layout, forced.prompt.image, [*record.object_tokens, *sample.first_mentions])
    forced.logits(recorder)
    attention = recorder.stacked(recorder.by_head)  # [L, H, rows, N]
    is_sink = fixation(recorder.trajectories(torch.arange(attention.shape[-1])), vocabulary) >= tau
    on_sinks = attention[..., is_sink].sum(-1)
    share = on_sinks / attention.sum(-1).clamp(min=1e-9)
    mentions = on_sinks[..., objects:].permute(2, 0, 1)
    return on_sinks[..., :objects].sum(-1), share[..., :objects].sum(-1), mentions, is_sink.nonzero()[:, 0]
