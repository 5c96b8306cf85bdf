"""What the speed benchmark runs: a real model on photos, or random weights in LLaVA's shape."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from PIL import Image

from hf_halluguard.artifacts.calibration import Calibration
from hf_halluguard.artifacts.config import ArtifactConfig
from hf_halluguard.defaults import PROMPT
from hf_halluguard.methods import method_class
from hf_halluguard.runtime.keyword import generate
from hf_halluguard.runtime.layout import Layout
from hf_halluguard.runtime.responder import Chat, Responder

RANDOM_LLAVA = "random-llava"
_HEAD_SIZE, _IMAGE_TOKEN = 128, 32000


@dataclass(frozen=True)
class Workload:
    model: Any
    inputs: dict[str, Any]
    run: Callable[..., Any]  # takes generate's options

    @property
    def description(self) -> str:
        rows, length = self.inputs["input_ids"].shape
        return f"{self.model.device}, {str(self.model.dtype).removeprefix('torch.')}, {rows} × {length} prompt tokens"


def on_photos(responder: Responder, rows: int, through_pipeline: bool) -> Workload:
    """The vision tower runs once beforehand. No method changes it, and its time would hide the methods'."""
    photo = Image.effect_mandelbrot((1024, 1024), (-2, -1.5, 1, 1.5), 50).convert("RGB")
    batch = responder.batch([Chat(photo.copy, [PROMPT])] * rows)
    call: Callable[..., Any] = partial(generate, responder.model, **batch.inputs)
    if through_pipeline:
        pipeline = transformers.pipeline("image-text-to-text", responder.model, processor=responder.processor)
        chat = [{"role": "user", "content": [{"type": "image", "image": photo}, {"type": "text", "text": PROMPT}]}]

        def call(**options: Any) -> Any:
            return pipeline([chat] * rows, batch_size=rows, generate_kwargs=options, processor_kwargs=responder.options)

    def run(**options: Any) -> Any:
        with batch.encoded():
            return call(**options)

    return Workload(responder.model, dict(batch.inputs), run)


def random_llava(layers: int, width: int, image_tokens: int, rows: int, device: str, dtype: str) -> Workload:
    """LLaVA-1.5's decoder in proportion, behind a vision tower too small to count."""
    text = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": width * 43 // 16}
    text |= {"num_attention_heads": width // _HEAD_SIZE, "vocab_size": 32064, "max_position_embeddings": 32768}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 1}
    vision |= {"image_size": 2, "patch_size": 2}  # one token for each image
    config = transformers.LlavaConfig(text_config=text, vision_config=vision, image_token_index=_IMAGE_TOKEN)
    torch.manual_seed(0)
    with torch.device(device if device != "auto" else torch.accelerator.current_accelerator(True) or "cpu"):
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype.replace("auto", "bfloat16"))
        ids = torch.randint(3, _IMAGE_TOKEN, (rows, image_tokens + 48))
        ids[:, 32:-16] = _IMAGE_TOKEN
        pixels = torch.randn(rows * image_tokens, 3, 2, 2, dtype=model.dtype)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "pixel_values": pixels}
    return Workload(model.eval(), inputs, partial(generate, model, **inputs))


def random_calibration(layout: Layout) -> Calibration:
    """For a model without one, with auto's usual recipe. The time does not depend on the values."""
    shape, attention_layers = layout.shape, len(layout.attention_layers)
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    nvar = torch.full((shape.layers, shape.heads), -1.0)
    nvar[layout.attention_layers] = random(attention_layers, shape.heads).sigmoid()
    always = torch.tensor([0.0] * shape.hidden_size + [1.0])  # every prompt asks for a description
    tensors = {
        "savae.nvar": nvar,
        "tlvs.vectors": random(shape.layers, shape.hidden_size),
        "tlvs.scales": torch.full((shape.layers, 1), 1e-3),
        "tlvs.gate": torch.tensor([0.1, 0.3]),
        "steer.vectors": 1e-3 * random(shape.layers, shape.hidden_size),
        "verify.survey": torch.arange(12),
        "verify.cue": torch.arange(3),
        "verify.words": random(shape.vocab_size) > 0,
        "verify.weights": random(shape.hidden_size + 1),
        "stop.breaks": random(3, shape.vocab_size) > 0,
        "monitor.heads": random(2, attention_layers * shape.heads),
        "monitor.position_and_bias": random(2),
        "monitor.content_words": random(shape.vocab_size) > 0,
        **{f"{name}.probe": always for name in ("steer", "verify", "stop")},
    }
    settings: dict[str, Any] = {"steer": {}, "verify": {}, "stop": {"length": 100}, "monitor": {}}
    recipe = [{"method": name} for name in settings]
    calibration = Calibration(ArtifactConfig(base_model=layout.checkpoint()))
    calibration = calibration.updated(tensors, settings=settings, recipe=recipe)
    for name in ("savae", "tlvs"):
        calibration = method_class(name).ladder()[0].stored_in(calibration)
    return calibration
