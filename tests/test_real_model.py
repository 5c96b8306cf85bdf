"""SmolVLM-256M-Instruct with its shipped calibration. The first run downloads it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from reference import Reference
from skimage import data

import hf_halluguard as hg
from hf_halluguard.calibration.detector import detect
from hf_halluguard.calibration.samples import Sample
from hf_halluguard.calibration.verifier import verified_bonuses
from hf_halluguard.cli.options import DEFAULT_MODEL
from hf_halluguard.data.photos import Photo
from hf_halluguard.data.vocabulary import Vocabulary
from hf_halluguard.defaults import DETECTOR
from hf_halluguard.evaluation.benchmark import Item
from hf_halluguard.runtime.blind import blind_state
from hf_halluguard.runtime.guards import calibration_for
from hf_halluguard.runtime.loading import load
from hf_halluguard.runtime.prompt import Prompt
from hf_halluguard.runtime.responder import Chat, Responder

ROOT = Path(__file__).parents[1]
CAT = Photo("cat", Image.fromarray(data.chelsea()))
FULL = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}


@pytest.fixture(scope="module")
def smol():
    return Responder(*load(DEFAULT_MODEL, "cpu", "float32", None, None), {"do_image_splitting": False})


def test_equation_8(smol):
    model, inputs, calibration = (
        smol.model,
        smol.inputs([CAT()], [["Describe the image."]]),
        calibration_for(smol.layout),
    )
    rule = calibration.config.settings["savae"] | {"heads": set(map(tuple, calibration.tensor("savae.heads").tolist()))}
    tokens, steps = Reference(
        model, inputs, smol.layout.image_token_ids, calibration.config.marker_ids, {"savae": rule}
    ).generate(3)
    plain, output = model.generate(**inputs, **FULL), hg.generate(model, **inputs, **FULL, halluguard="savae")
    assert output.sequences[0, -3:].tolist() == tokens
    torch.testing.assert_close(torch.cat(output.logits), steps["logits"], atol=2e-3, rtol=0)
    assert (output.logits[0] - plain.logits[0]).abs().max() > 0.1
    assert torch.equal(torch.cat(model.generate(**inputs, **FULL).logits), torch.cat(plain.logits))


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_no_strength_and_the_monitor_are_plain(smol, attention):
    smol.model.set_attn_implementation(attention)
    batch = smol.batch([Chat(CAT, ["Describe the image."])])
    with batch.encoded():
        plain, *others = (
            hg.generate(smol.model, **batch.inputs, **FULL, halluguard=guard)
            for guard in (False, hg.SAVAE(alpha=0), "monitor")
        )
    assert all(torch.equal(torch.cat(each.logits), torch.cat(plain.logits)) for each in others)


def test_stop_strings(smol):
    (answer,) = smol.batch([Chat(CAT, ["Describe the image."])]).answer(
        "auto", max_new_tokens=60, stop_strings="cat", tokenizer=smol.tokenizer
    )
    assert answer.text.endswith("cat")


@pytest.mark.parametrize(
    ("prompt", "acting"),
    [
        ("Please give me a detailed description of this picture.", ["steer", "stop"]),
        ("What do you see here?", ["steer", "stop"]),
        ("Give a short caption.", ["stop"]),
        ("Make up a fairy tale about this animal.", []),
        ("Answer with JSON that has the fields animal and color.", []),
        ("Read out every word on the label.", []),
    ],
)
def test_only_descriptions_are_ended_early_and_only_full_ones_steered(smol, prompt, acting):
    calibration = calibration_for(smol.layout)
    inputs = Prompt.read(smol.layout, smol.inputs([CAT()], [[prompt]]))
    state = blind_state(smol.layout, inputs, calibration.config.marker_ids, 20)[0]
    probes = {name: calibration.tensor(f"{name}.probe") for name in ("steer", "stop")}
    assert [name for name, probe in probes.items() if state / state.norm() @ probe[:-1] + probe[-1] > 0] == acting


def test_verify_finds_the_cat_and_no_dog(smol):
    cat, dog = smol.tokenizer.encode(" cat dog", add_special_tokens=False)
    sample = Sample(Item("cat", CAT, ("Describe the image.",)), None, [], "", [], {})
    ((for_cat, for_dog),) = verified_bonuses(smol, [sample], calibration_for(smol.layout), [cat, dog])
    assert for_cat > 0 > for_dog


def test_auto_leaves_a_question_as_it_is(smol):
    batch = smol.batch([Chat(CAT, ["How many animals are there?"])])
    with batch.encoded():
        plain, auto = (hg.generate(smol.model, **batch.inputs, **FULL, halluguard=each) for each in (False, "auto"))
    assert torch.equal(torch.cat(auto.logits), torch.cat(plain.logits))


def test_detector():
    assert "cat" in detect(DETECTOR, [CAT], Vocabulary.coco(), "cpu")[0]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_elsewhere_it_needs_only_the_model(smol, tmp_path, source):
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    pip = [sys.executable, "-m", "pip", "-q"]
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, ROOT], check=True)
    package = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    subprocess.run([*pip, "install", "--no-deps", "--target", tmp_path / "site", package], check=True)
    CAT().save(tmp_path / "photo.jpg")
    result = subprocess.run(
        [tmp_path / "site/bin/hf-halluguard", "describe", "photo.jpg", "--max-tiles", "1", "--max-new-tokens", "24"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site"), "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert result.stdout.count("cat") >= 2, result.stderr
    assert (tmp_path / "site/hf_halluguard/py.typed").exists()
