"""The command, on a tiny checkpoint."""

import json

import pytest
import torch
import transformers as tf
from cases import guarded, prompt
from families import TEXT, photo

from hf_halluguard.defaults import PROMPT
from hf_halluguard.report.terminal import side_by_side


def test_describe_one_photo(tiny, checkpoint, album, command):
    status, output, _ = command(
        "describe", album[0] / "00.png", "--model", checkpoint, "--method", "SAVAE:alpha=2+tlvs", "--max-new-tokens", 3
    )
    assert status == 0
    for guard in (False, [{"method": "savae", "alpha": 2}, "tlvs"]):
        assert (
            tiny[1].decode(guarded(tiny[0], prompt(*tiny, [PROMPT]), guard, max_new_tokens=3).sequences[0, -3:])
            in output
        )


def test_without_a_photo_it_describes_the_sample(checkpoint, command, tmp_path):
    status, *_ = command("describe", "--model", checkpoint, "--max-new-tokens", 3, "--output", tmp_path / "one.jsonl")
    assert status == 0
    assert json.loads((tmp_path / "one.jsonl").read_text())["image"] == "coffee.png"


def test_describe_a_folder_and_resume(checkpoint, album, command, tmp_path):
    arguments = ("describe", album[0], "--model", checkpoint, "--max-new-tokens", 9, "--output", tmp_path / "alt.jsonl")
    (album[0] / "cut.jpg").write_bytes(b"\xff\xd8")
    assert "cut.jpg" in command(*arguments)[2]
    photo(9).save(album[0] / "new.png")
    command(*arguments)
    rows = [json.loads(line) for line in (tmp_path / "alt.jsonl").read_text().splitlines()]
    spans = [(row["text"][span["start"] : span["end"]], span["text"]) for row in rows for span in row["risky"]]
    assert len(rows) == len(next(tmp_path.glob(".alt.jsonl.journal/*")).read_text().strip().splitlines()) == 6
    assert spans
    assert all(found == named for found, named in spans)


def test_calibrate_evaluate_and_score(checkpoint, album, command, tmp_path):
    photos, artifact = ("--images", album[0], "--annotations", album[1], "--max-new-tokens", 9), tmp_path / "artifact"
    assert command("calibrate", checkpoint, *photos, "--trials", 1, "--output", artifact)[0] == 0
    assert {path.name for path in artifact.iterdir()} == {
        "config.json",
        "calibration.safetensors",
        "README.md",
        "report.html",
    }
    evaluate = ("--method", "auto", "--method", "pai", "--output", tmp_path, "--artifacts", artifact, "--record")
    rows = json.loads(command("evaluate", "chair", checkpoint, *photos, *evaluate, "--json")[1])["rows"]
    assert list(rows) == ["plain", "auto", "pai"]
    assert (tmp_path / "chair.png").read_bytes().startswith(b"\x89PNG")
    assert f"| pai | {rows['pai']['invented']:.1f} |" in (artifact / "README.md").read_text()
    scores = json.loads(command("score", "chair", tmp_path / "chair-pai.json", "--annotations", album[1], "--json")[1])
    assert scores["chair_i"] == rows["pai"]["chair_i"]
    assert "accuracy_change range" in command("evaluate", "pope-chat", checkpoint, *photos, *evaluate, "--pairs", 1)[1]


@pytest.mark.parametrize(
    "options", [("--shape", 3, 128, "--image-tokens", 8), ("--pipeline", "--batch-size", 2)], ids=str
)
def test_bench_reports_ratios(checkpoint, command, options):
    model = checkpoint if "--pipeline" in options else "random-llava"
    rows = json.loads(command("bench", model, *options, "--rounds", 1, "--new-tokens", 4, "--json")[1])["rows"]
    assert list(rows) == ["plain", "savae", "tlvs", "pai", "two passes", "two eager passes"]
    assert rows["tlvs"]["token"] == pytest.approx(rows["tlvs"]["token_ms"] / rows["plain"]["token_ms"])
    assert rows["plain"]["peak_memory"] == 1
    ceiling = "two eager passes" if torch.accelerator.is_available() else "two passes"  # `bench` takes any GPU
    assert rows["plain"]["operators"] < rows["savae"]["operators"] < rows[ceiling]["operators"]
    assert 0 < rows["savae"]["syncs"] == rows["plain"]["syncs"]


def test_bench_times_auto_without_a_calibration(command):
    options = ("--shape", 3, 128, "--image-tokens", 8, "--rounds", 1, "--new-tokens", 4, "--no-baselines", "--json")
    rows = json.loads(command("bench", "random-llava", "--method", "auto", "--method", "steer", *options)[1])["rows"]
    assert rows["plain"]["operators"] < rows["steer"]["operators"] < rows["auto"]["operators"]
    assert rows["auto"]["syncs"] == rows["plain"]["syncs"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("describe --method savage", "the known ones are auto, savae"),
        ("describe --method savae:alpha=nan", "alpha=nan"),
        ("describe gone.jpg", "gone.jpg"),
        ("describe --model text", "text only"),
        ("describe --model model --artifacts photos", "holds no calibration"),
        ("describe --model model --method savae:heads=[[9,9]]", "out of range"),
        ("describe photos --model model --output photos/00.png", "choose another --output"),
        ("calibrate model --images text", "no photos"),
        ("calibrate model --images photos --output model", "not a calibration's"),
        ("evaluate chair model --images photos", "--annotations"),
        ("score chair gone.json --annotations instances.json", "gone.json"),
    ],
)
def test_bad_input_gets_one_sentence(checkpoint, album, command, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    tf.LlamaConfig(**TEXT).save_pretrained("text")
    status, _, errors = command(*arguments.split())
    assert status == 1
    assert cause in errors.splitlines()[-1]
    assert errors.splitlines()[-1].startswith("Error: ")


def test_model_output_stays_text_in_the_terminal(capsys):
    side_by_side({"[b]a": "[red]x[/red] \x1b[2J :cat:"})
    assert "[red]x[/red] \\x1b[2J :cat:" in capsys.readouterr().out
