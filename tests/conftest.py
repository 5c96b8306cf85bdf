import logging
from functools import partial
from pathlib import Path

import pytest
import torch
from cases import calibration_for, write_album
from families import build
from huggingface_hub import constants
from hypothesis import settings
from stand_in_hub import TOKEN, stand_in_hub

import hf_halluguard
from hf_halluguard.cli import main
from hf_halluguard.runtime.guards import forget_calibrations

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=20)
settings.load_profile("seeded")
# With TEST_DEVICE=cuda, results are compared with the CPU's in full float32.
torch.backends.cudnn.allow_tf32 = False
torch.testing.assert_close = partial(torch.testing.assert_close, check_device=False)


@pytest.fixture(autouse=True)
def clean_slate(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HALLUGUARD_HOME", str(tmp_path / "store"))
    yield
    hf_halluguard.disable()
    forget_calibrations()


@pytest.fixture
def tiny():
    return build()


@pytest.fixture
def checkpoint(tiny, tmp_path):
    """The folder of a tiny model that has been calibrated."""
    for part in tiny:
        part.save_pretrained(tmp_path / "model")
    calibration_for(tiny[0]).save_pretrained(tmp_path / "model" / "halluguard")
    return tmp_path / "model"


@pytest.fixture
def album(tmp_path):
    """A folder of photos, and a COCO file that gives each of them seven objects."""
    return write_album(tmp_path, 5)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with stand_in_hub() as (address, repos):
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield repos


@pytest.fixture
def command(capsys):
    """Runs the command in this process, and returns its exit status, output and error output."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(each) for each in arguments])
        return stop.value.code, *capsys.readouterr()

    yield run
    logger = logging.getLogger("hf_halluguard")
    logger.handlers, logger.propagate = [], True


@pytest.fixture(scope="session")
def public_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public benchmark files are not beside the checkout")
    return folder
