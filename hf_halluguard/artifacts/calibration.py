"""A calibration in memory, and its folder on disk."""

import hashlib
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import safetensors
import safetensors.torch
import torch

from hf_halluguard.artifacts import hub
from hf_halluguard.artifacts.card import render_card
from hf_halluguard.artifacts.config import FORMAT_VERSION, ArtifactConfig
from hf_halluguard.errors import ArtifactError

CONFIG_FILE = "config.json"
TENSORS_FILE = "calibration.safetensors"
CARD_FILE = "README.md"


@dataclass(frozen=True, eq=False)
class Calibration:
    """What `calibrate` learned about one checkpoint."""

    config: ArtifactConfig
    tensors: Mapping[str, torch.Tensor] = field(default_factory=dict, repr=False)

    def updated(self, tensors: Mapping[str, torch.Tensor] | None = None, **entries: Any) -> Calibration:
        """A copy with these tensors and config entries. Entries that are tables are merged, not replaced."""
        for name, value in entries.items():
            if isinstance(value, dict):
                entries[name] = getattr(self.config, name) | value
        added = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in (tensors or {}).items()}
        return Calibration(msgspec.structs.replace(self.config, **entries), {**self.tensors, **added})

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        """The named tensor, checked against the shape, if one is given, in which -1 is any size."""
        if name not in self.tensors:
            raise ArtifactError(
                f"The calibration of {self.config.base_model.name} holds no {name}; add it with "
                f"`hf-halluguard calibrate {self.config.base_model.name} --images DIR`."
            )
        found = self.tensors[name]
        fits = found.ndim == len(shape) and all(
            want in (-1, size) for want, size in zip(shape, found.shape, strict=True)
        )
        if shape and not fits:
            raise ArtifactError(f"The calibration is damaged: {name} has shape {tuple(found.shape)}, not {shape}.")
        return found

    @property
    def checksum(self) -> str:
        digest = hashlib.sha256()
        for name, tensor in sorted(self.tensors.items()):
            digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
            digest.update(tensor.flatten().view(torch.uint8).numpy().tobytes())
        return digest.hexdigest()

    @classmethod
    def from_pretrained(
        cls,
        source: str | os.PathLike[str],
        *,
        revision: str | None = None,
        token: str | bool | None = None,
        local_files_only: bool = False,
        subfolder: str = "",
    ) -> Calibration:
        """Open a folder, or a repo on the Hugging Face Hub."""
        folder = Path(source).expanduser()
        if folder.is_dir():
            return _read(folder / subfolder, str(folder / subfolder))
        if not isinstance(source, str) or folder.exists() or not hub.is_repo_id(source):
            raise ArtifactError(f"{source} is not a calibration folder, nor the name of a Hub repo.")
        options = {"revision": revision, "token": token, "local_files_only": local_files_only, "subfolder": subfolder}
        return _read(hub.download(source, (CONFIG_FILE, TENSORS_FILE), **options), source)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write the artifact. An interrupted write leaves the folder's earlier artifact, or this one, whole."""
        folder = Path(folder).expanduser()
        check_destination(folder)
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".writing-") as staging:
            for name, content in self._files().items():
                with Path(staging, name).open("wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
                Path(staging, name).replace(folder / name)

    def push_to_hub(self, repo_id: str, *, private: bool | None = None, token: str | bool | None = None) -> str:
        """Upload the artifact in one commit, and return the commit's address."""
        if existing := hub.read_if_present(repo_id, CONFIG_FILE, token):
            _check_is_ours(existing, repo_id)
        return hub.upload(repo_id, self._files(), private=private, token=token)

    def _files(self) -> dict[str, bytes]:
        """In the order of writing. The tensors carry a copy of the config, so their arrival is the commit."""
        config = msgspec.structs.replace(self.config, tensors_sha256=self.checksum)
        text = msgspec.json.format(msgspec.json.encode(config)) + b"\n"
        return {
            TENSORS_FILE: safetensors.torch.save(dict(self.tensors), metadata={"config": text.decode()}),
            CONFIG_FILE: text,
            CARD_FILE: render_card(config).encode(),
        }


def check_destination(folder: Path) -> None:
    """Refuse a folder whose config.json or README.md is somebody else's, such as a model's own."""
    if folder.exists() and not folder.is_dir():
        raise ArtifactError(f"{folder} is a file, and a calibration needs a folder.")
    if (folder / TENSORS_FILE).exists():
        return
    for name in (CONFIG_FILE, CARD_FILE):
        if (folder / name).exists():
            raise ArtifactError(f"{folder} has a {name} that is not a calibration's; choose another folder.")


def read_config(folder: Path, label: str) -> ArtifactConfig:
    if not (folder / CONFIG_FILE).is_file():
        raise ArtifactError(f"{label} holds no calibration: {CONFIG_FILE} is missing.")
    return _parse_config((folder / CONFIG_FILE).read_bytes(), label)


class _Header(msgspec.Struct):
    format_version: int | None = None


def _check_is_ours(text: bytes, label: str) -> None:
    try:
        version = msgspec.json.decode(text, type=_Header).format_version
    except msgspec.DecodeError as error:
        raise ArtifactError(f"The {CONFIG_FILE} of {label} is damaged: {error}.") from None
    if version is None:
        raise ArtifactError(f"{label} is not a calibration: its {CONFIG_FILE} belongs to something else.")
    if version > FORMAT_VERSION:
        raise ArtifactError(
            f"{label} has format version {version} and this release reads up to {FORMAT_VERSION}; "
            "upgrade hf-halluguard."
        )


def _parse_config(text: bytes, label: str) -> ArtifactConfig:
    _check_is_ours(text, label)
    try:
        return msgspec.json.decode(text, type=ArtifactConfig)
    except msgspec.DecodeError as error:
        raise ArtifactError(f"The {CONFIG_FILE} of {label} is damaged: {error}.") from None


def _read(folder: Path, label: str) -> Calibration:
    config = read_config(folder, label)
    if not (folder / TENSORS_FILE).is_file():
        raise ArtifactError(f"The calibration in {label} is incomplete: {TENSORS_FILE} is missing.")
    try:
        with safetensors.safe_open(folder / TENSORS_FILE, "pt") as file:
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            config_copy = (file.metadata() or {}).get("config")
    except safetensors.SafetensorError as error:
        raise ArtifactError(f"The {TENSORS_FILE} of {label} is truncated or damaged: {error}.") from None
    checksum = Calibration(config, tensors).checksum
    if config.tensors_sha256 != checksum and config_copy:  # a write that stopped between the two files
        config = _parse_config(config_copy.encode(), label)
    if config.tensors_sha256 != checksum or not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise ArtifactError(f"The {TENSORS_FILE} of {label} is damaged: its values are not those that were saved.")
    return Calibration(config, tensors)
