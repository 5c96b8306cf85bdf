"""Every example runs, and the docs say what the code does."""

import io
import re
import runpy
import sys
from pathlib import Path

import pytest
import typer
from families import FAMILIES, REFUSED

from hf_halluguard.cli import app
from hf_halluguard.methods import NAMES

ROOT = Path(__file__).parents[1]


@pytest.fixture
def run(monkeypatch, capsys):
    def example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
        return capsys.readouterr().out.strip()

    return example


def test_quickstart_on_the_real_model(run):
    texts = re.split(r"--- \w+\n", run("quickstart"))[1:]
    assert len(set(texts)) == 4
    assert all("cup" in text for text in texts)
    assert texts[1].strip().endswith(".")


def test_pipeline(run, checkpoint, album):
    assert len(run("pipeline", checkpoint, album[0] / "00.png").split()) > 50


def test_streaming_chat(run, checkpoint, album, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("describe the image\nis there a dog ?\n"))
    assert len(set(run("streaming_chat", checkpoint, album[0] / "00.png").splitlines())) == 2


def test_alt_text(run, checkpoint, album):
    assert len(re.findall(r"(?m)^\d\d\.png: .*\[\w+\]", run("alt_text", checkpoint, album[0]))) == 5


def test_calibrate_and_publish(run, checkpoint, album, hub):
    run("calibrate_and_publish", checkpoint, album[0], "org/mine")
    assert hub["org/mine"]["private"]
    assert "calibration.safetensors" in next(iter(hub["org/mine"]["commits"].values()))


def test_own_method(run, checkpoint, album):
    assert len(set(run("own_method", checkpoint, album[0] / "00.png").splitlines())) == 2


def test_the_support_table_is_the_test_matrix():
    rows = re.findall(r"(?m)^\| (.+?) \| (all.*?) \| (.+?) \|$", (ROOT / "docs/models.md").read_text())
    expected = dict.fromkeys(FAMILIES, "all") | {family: f"all but `{method}`" for family, method in REFUSED}
    assert {family: methods for family, methods, _ in rows} == expected
    assert [family for family, _, weights in rows if weights != "tiny random"] == ["Idefics3"]


def test_the_docs_name_every_method_and_only_real_options():
    pages = "".join(path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    commands = typer.main.get_command(app).commands
    options = {
        name
        for each in (*commands.values(), commands["score"].commands["chair"])
        for option in each.params
        for name in option.opts + option.secondary_opts
    }
    assert set(re.findall(r"(?<![\w-])--[a-z]+(?:-[a-z]+)*\b", pages)) - options <= {"--help", "--cpu", "--tasks"}
    assert all(f"`{name}`" in (ROOT / "docs/api.md").read_text() for name in NAMES)
