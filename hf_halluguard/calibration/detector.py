"""Model-labelled objects for photos that nobody has annotated."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoImageProcessor, AutoModelForObjectDetection

from hf_halluguard.data.photos import Photo
from hf_halluguard.data.vocabulary import Vocabulary
from hf_halluguard.errors import HalluGuardError
from hf_halluguard.runtime.processes import shared_map

_CONFIDENCE = 0.8


def detect(name: str, photos: Sequence[Photo], vocabulary: Vocabulary, device: Any) -> list[frozenset[str]]:
    try:
        processor = AutoImageProcessor.from_pretrained(name)
        model = AutoModelForObjectDetection.from_pretrained(name).to(device)
    except (OSError, ValueError, ImportError) as error:
        raise HalluGuardError(
            f"Cannot load the detector {name} ({str(error).strip().splitlines()[0]}); "
            "give annotations, or calibrate without a detector."
        ) from error

    @torch.no_grad()
    def objects(photo: Photo) -> frozenset[str]:
        outputs = model(**processor(photo(), return_tensors="pt").to(device))
        labels = processor.post_process_object_detection(outputs, threshold=_CONFIDENCE)[0]["labels"].tolist()
        return frozenset(filter(None, (vocabulary.category(model.config.id2label[label]) for label in labels)))

    return shared_map(objects, photos, "Labelling objects")
