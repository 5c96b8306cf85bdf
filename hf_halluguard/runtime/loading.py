"""Load a checkpoint by name, with the usual options."""

import math
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForImageTextToText,
    AutoProcessor,
    BitsAndBytesConfig,
)

from hf_halluguard.artifacts.hub import is_repo_id
from hf_halluguard.errors import HalluGuardError


def load(name: str, device: str, dtype: str, revision: str | None, bits: int | None) -> tuple[Any, Any]:
    """The model and its processor. A checkpoint that is already quantised loads as it is."""
    try:
        config = AutoConfig.from_pretrained(name, revision=revision)
        if type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            raise HalluGuardError(f"it is a {config.model_type} model, which takes text only or no images")
        accelerated = device != "cpu" and torch.accelerator.is_available()
        options = {
            "device_map": device if accelerated or device != "auto" else None,
            # Most CPUs emulate half precision, at up to ten times the cost.
            "dtype": "float32" if dtype == "auto" and not accelerated else dtype,
        }
        if bits:
            options["quantization_config"] = BitsAndBytesConfig(load_in_4bit=bits == 4, load_in_8bit=bits == 8)
        model = AutoModelForImageTextToText.from_pretrained(name, revision=revision, **options)
        return model, AutoProcessor.from_pretrained(name, revision=revision)
    except (OSError, ValueError, ImportError, RuntimeError, AssertionError) as error:
        raise HalluGuardError(f"Cannot load {name}: {str(error).strip().splitlines()[0].rstrip('.')}.") from error


def cached_commit(name: str, revision: str | None) -> str | None:
    """The commit that a loaded Hub checkpoint came from. transformers does not keep it."""
    path = try_to_load_from_cache(name, "config.json", revision=revision) if is_repo_id(name) else None
    return Path(path).parent.name if isinstance(path, str) else None


def image_limits(processor: Any, max_tiles: int | None, max_pixels: int | None) -> dict[str, Any]:
    """The processor's own options for at most this many tiles, beside an overview, or pixels."""
    images, options = processor.image_processor, dict[str, Any]()
    if max_tiles is not None:
        if hasattr(images, "do_image_splitting") and max_tiles == 1:
            options["do_image_splitting"] = False
        elif hasattr(images, "max_image_size"):
            options["size"] = {"longest_edge": math.isqrt(max_tiles) * images.max_image_size["longest_edge"]}
        elif limit := next((name for name in ("max_tiles", "max_patches") if hasattr(images, name)), None):
            options[limit] = max_tiles
        elif hasattr(images, "image_grid_pinpoints") or hasattr(images, "merge_size"):
            raise HalluGuardError(f"{type(images).__name__} has no limit on tiles to set.")
    if max_pixels is not None:
        if not hasattr(images, "merge_size"):
            raise HalluGuardError(f"{type(images).__name__} has no limit on pixels to set; try a limit on tiles.")
        options["size"] = {"shortest_edge": min(images.size["shortest_edge"], max_pixels), "longest_edge": max_pixels}
    return options
