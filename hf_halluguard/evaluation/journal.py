"""Answers on disk as they come, so that a killed run resumes."""

import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from PIL import Image

from hf_halluguard.evaluation.benchmark import Item
from hf_halluguard.runtime.processes import state
from hf_halluguard.runtime.responder import Answer


class _Line(msgspec.Struct):
    key: str
    id: str
    answers: list[Answer]


class Journal:
    """Named by a hash of everything that decides the answers, so other settings never resume into it."""

    def __init__(self, folder: Path | None, settings: Mapping[str, Any]) -> None:
        self.answers: dict[str, list[Answer]] = {}
        self._path = None
        if folder is None:
            return
        name = hashlib.sha256(msgspec.json.encode(settings, order="sorted")).hexdigest()[:16]
        folder.mkdir(parents=True, exist_ok=True)
        self._path = folder / f"{name}.{state().process_index}.jsonl"
        for path in sorted(folder.glob(f"{name}.*.jsonl")):
            for text in path.read_bytes().splitlines():
                with suppress(msgspec.DecodeError):  # the line that a killed run was writing
                    line = msgspec.json.decode(text, type=_Line)
                    self.answers[line.key] = line.answers

    def add(self, entries: Mapping[str, tuple[Item, list[Answer]]]) -> None:
        lines = [_Line(key, item.id, answers) for key, (item, answers) in entries.items() if key not in self.answers]
        self.answers |= {line.key: line.answers for line in lines}
        if self._path:
            with self._path.open("ab") as file:
                file.write(b"".join(b"\n" + msgspec.json.encode(line) for line in lines))
                file.flush()
                os.fsync(file.fileno())


def item_key(item: Item) -> str:
    """By content: a renamed photo keeps its answers, and a changed one loses them."""
    content = item.photo.content if item.photo else b""
    if isinstance(content, Path):
        content = content.read_bytes()
    elif isinstance(content, Image.Image):
        content = repr((content.size, content.mode)).encode() + content.tobytes()
    return hashlib.sha256(msgspec.json.encode(item.questions) + content).hexdigest()[:24]
