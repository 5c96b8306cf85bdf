from pathlib import Path

import pytest
from families import build
from hypothesis import settings

import hf_halluguard
from hf_halluguard.runtime.guards import forget_calibrations

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=20)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def clean_slate(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HALLUGUARD_HOME", str(tmp_path / "store"))
    yield
    hf_halluguard.disable()
    forget_calibrations()


@pytest.fixture
def tiny():
    return build()


@pytest.fixture(scope="session")
def public_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public benchmark files are not beside the checkout")
    return folder
