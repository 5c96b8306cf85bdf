"""Which calibration a model gets."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import constants

from hf_halluguard.artifacts import hub
from hf_halluguard.artifacts.calibration import CONFIG_FILE, Calibration, read_config
from hf_halluguard.artifacts.config import Checkpoint
from hf_halluguard.errors import ArtifactError

MODEL_SUBFOLDER = "halluguard"
_PACKAGE = Path(__file__).parents[1]
# Inside the package in a wheel, beside it in a checkout.
_SHIPPED = (_PACKAGE / "hub_artifacts", _PACKAGE.parent / "hub_artifacts")


def user_store() -> Path:
    return Path(os.environ.get("HF_HALLUGUARD_HOME") or Path(constants.HF_HOME, "halluguard")).expanduser()


def find(checkpoint: Checkpoint) -> Calibration | None:
    """The user's own, else the one beside the model, else the shipped one."""
    if stored := next(_matching(checkpoint, user_store()), None):
        return Calibration.from_pretrained(stored)
    if own := _beside_model(checkpoint):
        if not own.config.base_model.matches(checkpoint):
            raise ArtifactError(
                f"The {MODEL_SUBFOLDER}/ folder of {checkpoint.name} was calibrated for other weights "
                f"({own.config.base_model.name}); calibrate again, or pass it as halluguard_artifacts to use it anyway."
            )
        return own
    shipped = next(_matching(checkpoint, *_SHIPPED), None)
    return Calibration.from_pretrained(shipped) if shipped else None


def store(calibration: Calibration) -> None:
    """Keep it for this user, in place of an earlier calibration of the same checkpoint."""
    calibration.save_pretrained(stored_folder(calibration.config.base_model))


def stored_folder(checkpoint: Checkpoint) -> Path:
    return next(_matching(checkpoint, user_store(), strict=False), user_store() / _store_name(checkpoint))


def _store_name(checkpoint: Checkpoint) -> str:
    return f"{Path(checkpoint.name).name}-{hashlib.sha256(repr(checkpoint.fingerprint).encode()).hexdigest()[:12]}"


def _matching(checkpoint: Checkpoint, *roots: Path, strict: bool = True) -> Iterator[Path]:
    for root in roots:
        for path in sorted(root.glob(f"*/{CONFIG_FILE}")):
            try:
                if read_config(path.parent, str(path.parent)).base_model.matches(checkpoint):
                    yield path.parent
            except ArtifactError:
                # Another model's damaged folder is no reason to stop this one.
                if strict and path.parent.name == _store_name(checkpoint):
                    raise


def _beside_model(checkpoint: Checkpoint) -> Calibration | None:
    if Path(checkpoint.name).is_dir():
        folder = Path(checkpoint.name, MODEL_SUBFOLDER)
        return Calibration.from_pretrained(folder) if folder.is_dir() else None
    if not hub.is_repo_id(checkpoint.name):
        return None
    cached_only = not hub.offers(checkpoint.name, f"{MODEL_SUBFOLDER}/{CONFIG_FILE}", checkpoint.revision)
    try:
        return Calibration.from_pretrained(
            checkpoint.name, revision=checkpoint.revision, subfolder=MODEL_SUBFOLDER, local_files_only=cached_only
        )
    except hub.NotOnHubError:
        return None
