"""Saving, finding, refusing and publishing calibrations."""

import json
from pathlib import Path

import pytest
import torch
from cases import FULL, assert_matches, calibration_for, prompt, reference
from families import build
from huggingface_hub import ModelCard

import hf_halluguard as hg
from hf_halluguard import ArtifactError, Calibration
from hf_halluguard.artifacts import lookup
from hf_halluguard.methods import NAMES
from hf_halluguard.runtime.layout import Layout


def with_alpha(model, alpha):
    return calibration_for(model).updated(settings={"savae": {"alpha": alpha}})


def alpha_of(calibration):
    return calibration.config.settings["savae"]["alpha"]


@pytest.fixture
def saved(tiny, tmp_path):
    calibration_for(tiny[0]).save_pretrained(tmp_path / "artifact")
    return tmp_path / "artifact"


def test_format_1_still_opens_and_runs(tiny):
    model, inputs, folder = tiny[0], prompt(*tiny), Path(__file__).with_name("format_1")
    assert Calibration.from_pretrained(folder).config.format_version == 1
    for guard, rules in {
        "savae": ["savae"],
        "tlvs": ["tlvs"],
        "stop": ["stop"],
        "auto": ["gains", "contrast", "monitor"],
    }.items():
        output = hg.generate(model, **inputs, **FULL, halluguard=guard, halluguard_artifacts=folder)
        assert_matches(output, reference(model, inputs, *rules))


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def edit_tensors(folder, change):
    (folder / "calibration.safetensors").write_bytes(change((folder / "calibration.safetensors").read_bytes()))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: edit_config(folder, format_version=2), "upgrade hf-halluguard"),
        (lambda folder: edit_config(folder, format_version=None), "not a calibration"),
        (lambda folder: edit_config(folder, settings=3), "config.json .* is damaged"),
        (lambda folder: (folder / "config.json").unlink(), "config.json is missing"),
        (lambda folder: (folder / "calibration.safetensors").unlink(), "incomplete"),
        (lambda folder: edit_tensors(folder, lambda content: content[:-9]), "truncated"),
        (
            lambda folder: edit_tensors(folder, lambda content: content[:-900] + b"\x07" + content[-899:]),
            "not those that were saved",
        ),
    ],
)
def test_damage_is_named(saved, damage, cause):
    damage(saved)
    with pytest.raises(ArtifactError, match=cause):
        Calibration.from_pretrained(saved)


@pytest.mark.parametrize("files_written", range(3))
def test_an_interrupted_write_leaves_a_whole_artifact(tiny, saved, monkeypatch, files_written):
    newer, replace, allowed = (
        with_alpha(tiny[0], 0.1).updated({"tlvs.gate": torch.ones(2)}),
        Path.replace,
        iter(range(files_written)),
    )

    def failing(*paths):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        return replace(*paths)

    monkeypatch.setattr(Path, "replace", failing)
    with pytest.raises(KeyboardInterrupt):
        newer.save_pretrained(saved)
    found, expected = Calibration.from_pretrained(saved), newer if files_written else calibration_for(tiny[0])
    assert (alpha_of(found), found.checksum) == (alpha_of(expected), expected.checksum)


def test_a_model_folder_is_never_overwritten(tiny, checkpoint):
    with pytest.raises(ArtifactError, match="not a calibration's"):
        calibration_for(tiny[0]).save_pretrained(checkpoint)


def test_lookup_order(tiny, checkpoint, tmp_path, monkeypatch):
    model = type(tiny[0]).from_pretrained(checkpoint, dtype=torch.bfloat16)  # a recast copy is the same checkpoint
    identity = Layout.of(model).checkpoint()
    with_alpha(tiny[0], 0.3).save_pretrained(tmp_path / "shipped" / "tiny")
    monkeypatch.setattr(lookup, "_SHIPPED", [tmp_path / "shipped"])
    assert alpha_of(lookup.find(Layout.of(tiny[0]).checkpoint())) == 0.3
    assert alpha_of(lookup.find(identity)) == 0.8
    lookup.store(with_alpha(tiny[0], 0.1))
    assert alpha_of(lookup.find(identity)) == 0.1


def test_another_checkpoint_needs_the_artifact_named(tiny, checkpoint):
    other, inputs = build(seed=1)[0], prompt(*tiny)
    lookup.store(calibration_for(tiny[0]))
    with pytest.raises(
        ArtifactError, match=r"hf-halluguard calibrate MODEL --images DIR.*needs none: contrast, devils"
    ):
        hg.generate(other, **inputs, halluguard="savae")
    other.save_pretrained(checkpoint)
    with pytest.raises(ArtifactError, match="other weights"):
        hg.generate(type(other).from_pretrained(checkpoint), **inputs, halluguard="savae")
    output = hg.generate(other, **inputs, **FULL, halluguard="savae", halluguard_artifacts=checkpoint / "halluguard")
    assert_matches(output, reference(other, inputs, "savae"))


def test_push_and_download_by_revision_and_offline(tiny, hub, saved, command, monkeypatch):
    first = with_alpha(tiny[0], 0.1).push_to_hub("org/tiny").rsplit("/", 1)[1]
    assert command("push", saved, "org/tiny")[0] == 0
    assert alpha_of(Calibration.from_pretrained("org/tiny", revision=first)) == 0.1
    inputs = prompt(*tiny)
    output = hg.generate(tiny[0], **inputs, **FULL, halluguard="savae", halluguard_artifacts="org/tiny")
    assert_matches(output, reference(tiny[0], inputs, "savae"))
    hub.clear()
    assert alpha_of(Calibration.from_pretrained("org/tiny", local_files_only=True)) == 0.8


def test_a_folder_in_the_models_repo_is_found_and_kept_for_offline_use(tiny, hub, saved):
    files = {f"halluguard/{path.name}": path.read_bytes() for path in saved.iterdir()}
    hub["org/model"] = {"private": False, "commits": {"a" * 40: files}}
    tiny[0].config.name_or_path = "org/model"
    assert alpha_of(lookup.find(Layout.of(tiny[0]).checkpoint())) == 0.8
    hub.clear()
    assert alpha_of(lookup.find(Layout.of(tiny[0]).checkpoint())) == 0.8


def test_each_hub_failure_has_its_own_message(tiny, hub):
    calibration = calibration_for(tiny[0])
    calibration.push_to_hub("org/secret", private=True)
    calibration.push_to_hub("org/open")
    hub["org/model"] = {"private": False, "commits": {"a" * 40: {"config.json": b'{"model_type": "llava"}'}}}
    failures = {
        "gated": lambda: Calibration.from_pretrained("org/gated"),
        "check the spelling": lambda: Calibration.from_pretrained("org/secret", token=False),
        "no revision v9": lambda: Calibration.from_pretrained("org/secret", revision="v9"),
        "offline": lambda: Calibration.from_pretrained("org/secret", local_files_only=True),
        "holds no calibration": lambda: Calibration.from_pretrained("org/model"),
        "belongs to something else": lambda: calibration.push_to_hub("org/model"),
        "is public": lambda: calibration.push_to_hub("org/open", private=True),
        "403": lambda: calibration.push_to_hub("org/new", token="hf_wrong"),
    }
    for cause, attempt in failures.items():
        with pytest.raises(ArtifactError, match=cause):
            attempt()


@pytest.mark.parametrize("size", ["256M", "500M"])
def test_shipped_artifacts_are_whole(size):
    folder = Path(__file__).parents[1] / "hub_artifacts" / f"SmolVLM-{size}-Instruct"
    config, card = Calibration.from_pretrained(folder).config, ModelCard.load(folder / "README.md")
    assert (card.data.base_model, card.data.base_model_relation) == (f"HuggingFaceTB/{folder.name}", "adapter")
    assert {"savae", "tlvs", "auto", "monitor"} <= config.calibrated_on.keys() <= set(NAMES)
    assert "chair" in config.results
