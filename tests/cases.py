"""A made-up calibration for the tiny models, and each method's settings beside the reference's."""

import json
import random

import torch
from families import HEADS, IDS, IMAGE, LAYERS, MARKERS, NEVER_SAID, VIDEO, WIDTH, WORDS, photo
from reference import Reference

import hf_halluguard as hg
from hf_halluguard.artifacts.config import ArtifactConfig
from hf_halluguard.methods.vcd import add_noise
from hf_halluguard.runtime.layout import Layout
from hf_halluguard.runtime.responder import Responder

CHOSEN = [(1, 0), (1, 3), (3, 1), (3, 2)]
VECTORS = torch.nn.functional.normalize(torch.randn(LAYERS, WIDTH, generator=torch.Generator().manual_seed(1)), dim=-1)
SCALES = torch.tensor([[1.0], [2.0], [3.0], [4.0]])
GATE = {"lambda_min": 0.2, "lambda_max": 2.0, "ema": 0.4, "cap": 1.4, "temperature": 1.5}
GAINS = torch.randn(LAYERS, HEADS, generator=torch.Generator().manual_seed(2))
PROBE = torch.randn(2, LAYERS, HEADS, generator=torch.Generator().manual_seed(3)) / 4
EVEN = torch.arange(len(IDS)) % 2 == 0
YES = torch.tensor([0.0] * WIDTH + [1.0])  # a probe that takes every prompt for a request for a description
VERIFIER = {
    "survey": [IDS[word] for word in ("there", "is", ",", "the")],
    "cue": [IDS[word] for word in ("there", "is")],
    "checkable": list(range(12, len(WORDS))),
    "weights": 4 * torch.randn(WIDTH + 1, generator=torch.Generator().manual_seed(4)),
}
SETTINGS = {
    "steer": {"strength": 0.7},
    "verify": {"strength": 1.5, "words": 16, "cutoff": 0.1},
    "gains": {"scale": 0.5},
    "stop": {"patience": 2.0},
    "monitor": {},
    "savae": {"alpha": 0.8},
    "tlvs": GATE,
    "contrast": {"gamma": 1.5},
    "devils": {"alpha": 0.7, "layers": (0, 2)},
    "pai": {"alpha": 0.6, "gamma": 1.5, "layers": (1, 3)},
    "vcd": {"alpha": 2.0, "noise_step": 900},
    "vista": {"strength": 0.3, "mix": 0.3, "layers": (1, 2)},
}
RULES = {
    **SETTINGS,
    "savae": {"alpha": 0.8, "heads": CHOSEN},
    "tlvs": GATE | {"mu": 0.1, "sigma": 0.3, "vectors": VECTORS * SCALES},
    "devils": {"alpha": 0.7, "heads": [(layer, head) for layer in range(3) for head in range(HEADS)]},
    "steer": {"strength": 0.7, "vectors": VECTORS * SCALES},
    "verify": SETTINGS["verify"] | VERIFIER,
    "gains": {"values": GAINS * 0.5},
    "monitor": {"heads": PROBE, "position": 0.3, "bias": -0.5, "content": EVEN},
    "pai": SETTINGS["pai"] | {"layers": (1, 2, 3)},
}
AUTO_PARTS = ["gains", "steer", "verify", "monitor"]
STEPS = 6
FULL = {"max_new_tokens": STEPS, "return_dict_in_generate": True, "output_logits": True}


def calibration_for(model):
    tensors = {
        "gains.values": GAINS,
        "steer.vectors": VECTORS * SCALES,
        **{f"{name}.probe": YES.clone() for name in ("gains", "steer", "verify", "stop")},
        **{f"verify.{name}": torch.as_tensor(VERIFIER[name]) for name in ("survey", "cue", "weights")},
        "verify.words": torch.isin(torch.arange(len(IDS)), torch.tensor(VERIFIER["checkable"])),
        "contrast.words": EVEN,
        "stop.breaks": torch.ones(3, len(IDS), dtype=torch.bool),
        "monitor.heads": PROBE[:, Layout.of(model).attention_layers].flatten(1),
        "monitor.position_and_bias": torch.tensor([0.3, -0.5]),
        "monitor.content_words": EVEN,
        "savae.heads": torch.tensor(CHOSEN),
        "savae.nvar": torch.arange(LAYERS * HEADS).view(LAYERS, HEADS) / 100,
        "tlvs.vectors": VECTORS,
        "tlvs.directions": -VECTORS,
        "tlvs.scales": SCALES,
        "tlvs.gate": torch.tensor([0.1, 0.3]),
    }
    config = ArtifactConfig(base_model=Layout.of(model).checkpoint(), marker_ids=tuple(MARKERS))
    return hg.Calibration(config).updated(
        tensors, settings=SETTINGS, recipe=[{"method": "gains"}, {"method": "contrast"}, {"method": "monitor"}]
    )


def write_album(folder, count):
    objects = [
        "dog",
        "cat",
        "car",
        "bus",
        "person",
        "chair",
        "bird",
        "horse",
        "boat",
        "pizza",
        "clock",
        "bed",
        "cup",
        "kite",
    ]
    (folder / "photos").mkdir()
    for seed in range(count):
        photo(seed).save(folder / "photos" / f"{seed:02}.png")
    coco = {
        "images": [{"id": seed, "file_name": f"{seed:02}.png"} for seed in range(count)],
        "categories": [{"id": index, "name": name} for index, name in enumerate(objects)],
        "annotations": [
            {"image_id": seed, "category_id": index}
            for seed in range(count)
            for index in random.Random(seed).sample(range(len(objects)), 7)
        ],
    }
    (folder / "instances.json").write_text(json.dumps(coco))
    return folder / "photos", folder / "instances.json"


def prompt(model, processor, texts=("describe the image",), photos=None):
    photos = [photo(seed) for seed in range(len(texts))] if photos is None else photos
    return dict(Responder(model, processor).inputs(photos, [[text] for text in texts]))


def guarded(model, inputs, guard, **options):
    options = FULL | {"halluguard_artifacts": calibration_for(model)} | options
    return hg.generate(model, **inputs, halluguard=guard, **options)


def reference(model, inputs, *names, **changes):
    rules = {name: RULES[name] | changes for name in names}
    if "vcd" in rules:
        rules["vcd"]["pixels"] = add_noise(inputs["pixel_values"], 900).cpu()
    return Reference(model, inputs, [IMAGE, VIDEO], MARKERS, rules)


def distribution(output, row=0):
    return torch.stack(output.logits)[:, row].softmax(-1)


def assert_matches(output, expected, row=0):
    """A row of generate's output against the reference's own greedy run."""
    tokens, steps = expected.generate(STEPS, NEVER_SAID)
    assert output.sequences[row, -STEPS:].tolist() == tokens
    torch.testing.assert_close(distribution(output, row), steps["logits"].softmax(-1), atol=2e-4, rtol=1e-3)
    if "monitor" in expected.rules:
        torch.testing.assert_close(output.halluguard.risk[row], expected.risk(tokens), atol=5e-4, rtol=1e-3)
    if "tlvs" in expected.rules:
        torch.testing.assert_close(output.halluguard.sensitivity[row], steps["sensitivity"], atol=5e-4, rtol=1e-3)
        torch.testing.assert_close(output.halluguard.strength[row], steps["strength"], atol=5e-4, rtol=1e-3)


def assert_differs(output, plain, step=0):
    assert (distribution(output)[step] - distribution(plain)[step]).abs().max() > 1e-3
