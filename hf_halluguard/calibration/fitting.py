"""The steps of a calibration, one for each method, over recordings that they share."""

import logging
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from hf_halluguard.artifacts.calibration import Calibration
from hf_halluguard.calibration import token_kinds
from hf_halluguard.calibration.directions import fit_directions, steering_scales
from hf_halluguard.calibration.heads import fit_heads
from hf_halluguard.calibration.naming import Naming
from hf_halluguard.calibration.object_loss import ObjectLoss
from hf_halluguard.calibration.recipe import choose_recipe
from hf_halluguard.calibration.recording import Record, record
from hf_halluguard.calibration.refinement import Refinement
from hf_halluguard.calibration.requests import RequestProbes, fit_request_probes
from hf_halluguard.calibration.risk import LEAST_MENTIONS, can_fit_risk, fit_risk
from hf_halluguard.calibration.samples import Sample
from hf_halluguard.calibration.tuning import Tuner
from hf_halluguard.calibration.verifier import LEAST_PHOTOS, can_fit_verifier, fit_verifier, verified_bonuses
from hf_halluguard.data.corrections import Correction
from hf_halluguard.errors import HalluGuardError
from hf_halluguard.evaluation.runner import label_of
from hf_halluguard.methods import AUTO, NAMES, known_name, method_class
from hf_halluguard.methods.gains import Gains
from hf_halluguard.methods.monitor import Monitor
from hf_halluguard.methods.steer import Steer
from hf_halluguard.methods.stop import NEVER, Stop
from hf_halluguard.methods.tlvs import TLVS
from hf_halluguard.methods.verify import Verify
from hf_halluguard.runtime.processes import shared_map
from hf_halluguard.runtime.responder import Responder

LEAST_TRAINING_PHOTOS = 32
_RECORDED_PHOTOS = 64  # heads and directions have settled long before
_PARTS_OF_AUTO = ("verify", "steer", "monitor")
logger = logging.getLogger("hf_halluguard")


def plan(methods: Sequence[str] | None, preset: str) -> dict[str, bool]:
    """The steps in order, and whether each was asked for by name."""
    if preset not in ("tuned", "paper"):
        raise HalluGuardError(f"Unknown preset {preset!r}; the known ones are tuned and paper.")
    usual = ["savae", "tlvs", AUTO] if preset == "tuned" else ["savae", "tlvs"]
    asked = [AUTO if name == Stop.name else name for name in map(known_name, methods or usual)]
    if preset == "paper" and AUTO in asked:
        raise HalluGuardError("auto is found by tuning, and has no published constants; leave out the preset.")
    needed = {*asked, *(_PARTS_OF_AUTO if AUTO in asked else ())}
    return {name: name in asked for name in sorted(needed, key=lambda name: (name == AUTO, NAMES.index(name)))}


@dataclass
class Fitting:
    calibration: Calibration  # so far
    samples: Sequence[Sample]
    tuner: Tuner
    source: dict[str, Any]  # what every method records of the photos
    corrections: Sequence[Correction] = ()
    sink_tokens: Sequence[int] | None = None
    tau: int | None = None

    def fit(self, name: str, is_required: bool = True) -> None:
        if reason := self._obstacle(name):
            if is_required:
                raise HalluGuardError(f"Cannot calibrate {name}: {reason}.")
            logger.info("Leaving out %s: %s.", name, reason)
            return
        if name in (AUTO, Gains.name) and "savae" not in self.calibration.config.settings:
            self.fit("savae")
        self._add(image_tokens={name: self.image_tokens})
        own_step = getattr(self, f"_fit_{name}", None)
        findings = own_step() if own_step else self._settle(name)
        self._add(calibrated_on={name: self.source | findings})

    def _obstacle(self, name: str) -> str | None:
        layout = self.responder.layout
        if name == Verify.name and len(layout.attention_layers) < layout.shape.layers:
            return "it needs attention in every layer"
        if name == Verify.name and not can_fit_verifier(self.training or self.samples, self.checkable):
            return f"it needs {LEAST_PHOTOS} photos that the model describes in English, and not all alike"
        if name in (Gains.name, Steer.name) and not self.training:
            return f"it needs {LEAST_TRAINING_PHOTOS} labelled photos beside the tuning photos"
        if name == Monitor.name and not can_fit_risk(self.samples):
            return f"it needs labelled photos whose descriptions name {LEAST_MENTIONS} true and as many false objects"
        return None

    def _fit_savae(self) -> dict[str, Any]:
        samples = self.samples[:_RECORDED_PHOTOS]
        tensors, findings = fit_heads(self.responder, samples, self.records, self.sink_tokens, self.tau)
        self._add(tensors)
        self.calibration = method_class("savae").ladder()[0].stored_in(self.calibration)  # the heads that trials use
        return findings | self._settle("savae")

    def _fit_tlvs(self) -> dict[str, Any]:
        is_paper, findings = self.source["preset"] == "paper", dict[str, Any]()
        self._add(fit_directions(self.records, absolute=is_paper))
        method = TLVS.published(self.responder.layout.shape) if is_paper else TLVS.as_trained()
        self.calibration = method.stored_in(self.calibration)
        refinement = Refinement(self.responder, self.calibration, method)
        if self.corrections:
            vectors, findings = refinement.on_corrections(self.corrections)
        elif self.training and not is_paper:
            vectors, findings = refinement.on_labels(self.training, self.object_loss)
        else:
            logger.info("Without corrections or enough labelled photos, tlvs keeps its unrefined directions.")
            vectors = self.calibration.tensor("tlvs.directions")
        self._add({"tlvs.vectors": vectors})
        return {"refinement": findings} | self._settle("tlvs")

    def _fit_steer(self) -> dict[str, Any]:
        vectors, findings = self.naming.vectors(steering_scales(self.records))
        self._add({"steer.vectors": vectors, "steer.probe": self.request_probes.full_length}, settings={Steer.name: {}})
        return findings

    def _fit_gains(self) -> dict[str, Any]:
        gains, findings = self.naming.gains(self.calibration.tensor("savae.heads"))
        tensors = {"gains.values": gains, "gains.probe": self.request_probes.full_length}
        self._add(tensors, settings={Gains.name: {"scale": 1.0}})
        return findings

    def _fit_verify(self) -> dict[str, Any]:
        tensors, findings = fit_verifier(
            self.responder, self.training or self.samples, self.checkable, self.object_loss.categories
        )
        self._add(tensors | {"verify.probe": self.request_probes.any_length}, settings={Verify.name: {}})
        return findings

    def _fit_monitor(self) -> dict[str, Any]:
        tensors, findings = fit_risk(self.responder, self.samples)
        self._add(
            tensors | {"monitor.content_words": token_kinds.content_words(self.pieces)}, settings={Monitor.name: {}}
        )
        return findings

    def _fit_auto(self) -> dict[str, Any]:
        tensors = {
            "contrast.words": token_kinds.common_words(self.pieces),
            "stop.breaks": token_kinds.sentence_breaks(self.pieces),
            "stop.probe": self.request_probes.any_length,
        }
        settings = self.calibration.config.settings
        self._add(tensors, settings={name: settings.get(name, {}) for name in ("contrast", Stop.name)})
        methods, findings = choose_recipe(self.tuner, replace(self.tuner, samples=self.samples), self.calibration)
        stop = next((method for method in methods if isinstance(method, Stop)), Stop(length=NEVER))
        self.calibration = stop.stored_in(self.calibration)
        self._add(recipe=[method.to_dict() for method in (*methods, *[Monitor()] * (Monitor.name in settings))])
        logger.info("auto is %s.", label_of(methods))
        return findings

    def _settle(self, name: str) -> dict[str, Any]:
        kind, findings = method_class(name), dict[str, Any]()
        method = kind.published(self.responder.layout.shape)
        if self.source["preset"] != "paper" and kind.ladder():
            if name not in ("savae", "tlvs"):  # or its earlier settings would fill the trials' other fields
                self._add(settings={name: {}})
            method, findings = self.tuner.tune(kind, self.calibration)
        self.calibration = method.stored_in(self.calibration)
        logger.info("%s is set to %s.", name, label_of(method))
        return findings

    def _add(self, *tensors: Any, **entries: Any) -> None:
        self.calibration = self.calibration.updated(*tensors, **entries)

    @property
    def responder(self) -> Responder:
        return self.tuner.answering.responder

    @property
    def training(self) -> Sequence[Sample]:
        """The labelled photos that tuning does not see, or none if they are too few."""
        rest = self.samples[: -len(self.tuner.samples)]
        return rest if self.tuner.labelled and len(rest) >= LEAST_TRAINING_PHOTOS else ()

    @cached_property
    def records(self) -> list[Record]:
        one = partial(record, self.responder, marker_ids=self.calibration.config.marker_ids)
        return shared_map(one, self.samples[:_RECORDED_PHOTOS], "Recording")

    @cached_property
    def image_tokens(self) -> int:
        photos = [sample.item.photo for sample in self.samples[:9] if sample.item.photo]
        return statistics.median_low(self.responder.image_tokens(photo()) for photo in photos)

    @cached_property
    def pieces(self) -> list[str]:
        return token_kinds.pieces(self.responder.tokenizer, self.responder.layout.shape.vocab_size)

    @cached_property
    def checkable(self) -> Tensor:
        return token_kinds.content_words(self.pieces) & token_kinds.common_words(self.pieces)

    @cached_property
    def object_loss(self) -> ObjectLoss:
        return ObjectLoss(self.pieces, self.tuner.vocabulary)

    @cached_property
    def naming(self) -> Naming:
        tokens = list(self.object_loss.categories)
        bonuses = torch.zeros(len(self.training), len(tokens))
        if Verify.name in self.calibration.config.settings:
            bonuses = verified_bonuses(self.responder, self.training, self.calibration, tokens)
        return Naming(self.responder, self.training, self.object_loss, bonuses)

    @cached_property
    def request_probes(self) -> RequestProbes:
        return fit_request_probes(self.responder, self.source["prompt"], self.calibration.config.marker_ids)
