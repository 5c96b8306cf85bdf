"""`calibrate`: from a model and photos to a stored calibration."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence, Set
from pathlib import Path
from typing import Any, Literal

import msgspec

from hf_halluguard.artifacts import lookup
from hf_halluguard.artifacts.calibration import Calibration
from hf_halluguard.artifacts.config import ArtifactConfig
from hf_halluguard.calibration.detector import detect
from hf_halluguard.calibration.fitting import Fitting, plan
from hf_halluguard.calibration.samples import Sample
from hf_halluguard.calibration.tuning import FEW_PHOTOS, Tuner
from hf_halluguard.data.coco import Annotations
from hf_halluguard.data.corrections import read_corrections
from hf_halluguard.data.photos import PhotoSource, find_photos, readable
from hf_halluguard.data.records import FilePath
from hf_halluguard.data.vocabulary import Vocabulary
from hf_halluguard.defaults import BATCH_SIZE, DETECTOR, MAX_NEW_TOKENS, MAX_PHOTOS, PROMPT, TUNING_PHOTOS
from hf_halluguard.errors import ArtifactError, HalluGuardError
from hf_halluguard.evaluation.answering import Answering
from hf_halluguard.evaluation.benchmark import PLAIN, Item
from hf_halluguard.evaluation.chair import photo_ids
from hf_halluguard.runtime.features import inputs_device
from hf_halluguard.runtime.guards import forget_calibrations
from hf_halluguard.runtime.loading import cached_commit
from hf_halluguard.runtime.processes import state
from hf_halluguard.runtime.responder import Responder

logger = logging.getLogger("hf_halluguard")


def calibrate(
    model: Any,
    processor: Any,
    images: PhotoSource,
    *,
    annotations: FilePath | Iterable[FilePath] | None = None,
    methods: str | Sequence[str] | None = None,
    preset: Literal["tuned", "paper"] = "tuned",
    corrections: FilePath | None = None,
    detector: str | None = DETECTOR,
    max_photos: int = MAX_PHOTOS,
    tuning_photos: int = TUNING_PHOTOS,
    trials: int | None = None,
    sink_tokens: Sequence[str] | None = None,
    tau: int | None = None,
    prompt: str = PROMPT,
    max_new_tokens: int = MAX_NEW_TOKENS,
    batch_size: int = BATCH_SIZE,
    processor_options: Mapping[str, Any] | None = None,
    cache: FilePath | None = None,
    revision: str | None = None,
) -> Calibration:
    """Fit and tune methods for this checkpoint, and store the result, so that the keyword then finds it.

    By default that is savae, tlvs and auto. Methods that are not named keep their earlier calibration.
    docs/calibration.md explains the options.
    """
    names = plan([methods] if isinstance(methods, str) else methods, preset)
    if min(max_photos, tuning_photos, batch_size, max_new_tokens, 1 if trials is None else trials) < 1:
        raise HalluGuardError("The numbers of photos, tokens and trials must each be at least 1.")
    folder = Path(cache) if cache else None
    responder = Responder(model, processor, processor_options, folder / "features" if folder else None)
    answering = Answering(responder, batch_size, folder / "journal" if folder else None)
    sinks = None if sink_tokens is None else [_token_id(responder.tokenizer, text) for text in sink_tokens]
    corrected = (
        read_corrections(corrections, Path(images) if isinstance(images, str | os.PathLike) else None)
        if corrections
        else []
    )
    photos, vocabulary = readable(find_photos(images), max_photos), Vocabulary.coco()

    present: Sequence[Set[str] | None] = [None] * len(photos)
    labels = "none"
    if annotations:
        coco = Annotations(annotations, vocabulary)
        present, labels = [coco.present(image) for image in photo_ids(photos, coco)], "annotations"
    elif detector and len(photos) >= FEW_PHOTOS and names.keys() & {"verify", "gains", "steer", "monitor"}:
        detected = detect(detector, photos, vocabulary, inputs_device(model))
        if sum(map(bool, detected)) >= FEW_PHOTOS // 2:
            present, labels = detected, f"model-labelled by {detector}"
        else:
            logger.info("The detector knows too few of these photos' objects, so they count as unlabelled.")

    items = [Item(photo.name, photo, (prompt,)) for photo in photos]
    answers = answering.run(items, {PLAIN: None}, None, "Describing", max_new_tokens=max_new_tokens)[PLAIN]
    samples = [
        Sample.of(item, objects, answer.tokens, responder.tokenizer, vocabulary)
        for item, objects, (answer,) in zip(items, present, answers, strict=True)
    ]
    if not (samples := [sample for sample in samples if sample.words]):
        raise HalluGuardError("The model says nothing about these photos; check the prompt and the chat template.")

    tuner = Tuner(answering, samples[-tuning_photos:], vocabulary, max_new_tokens, trials)
    source = {"photos": len(samples), "labels": labels, "prompt": prompt, "preset": preset}
    fitting = Fitting(_earlier(responder, revision), samples, tuner, source, corrected, sinks, tau)
    for name, is_required in names.items():
        fitting.fit(name, is_required)
    if state().is_main_process:
        lookup.store(fitting.calibration)
    state().wait_for_everyone()
    forget_calibrations()
    return fitting.calibration


def _earlier(responder: Responder, revision: str | None) -> Calibration:
    """What the keyword finds today, without its results, which were measured with the old settings."""
    checkpoint = responder.layout.checkpoint()
    checkpoint = msgspec.structs.replace(
        checkpoint, revision=checkpoint.revision or cached_commit(checkpoint.name, revision)
    )
    try:
        earlier = lookup.find(checkpoint)
    except ArtifactError as error:
        logger.warning("%s Starting afresh.", error)
        earlier = None
    earlier = earlier or Calibration(ArtifactConfig(base_model=checkpoint))
    changes = {"base_model": checkpoint, "marker_ids": responder.marker_ids(), "results": {}}
    return Calibration(msgspec.structs.replace(earlier.config, **changes), earlier.tensors)


def _token_id(tokenizer: Any, text: str) -> int:
    ids = (
        [tokenizer.get_vocab()[text]]
        if text in tokenizer.get_vocab()
        else tokenizer.encode(text, add_special_tokens=False)
    )
    if len(ids) != 1:
        raise HalluGuardError(f"The sink token {text!r} is {len(ids)} of this model's tokens, and must be one.")
    return ids[0]
