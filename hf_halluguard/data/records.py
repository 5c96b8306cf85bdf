"""Rows from a JSON, JSON Lines, CSV or parquet file, checked against a type and named by their place."""

import csv
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from hf_halluguard.errors import HalluGuardError

FilePath = str | os.PathLike[str]
# Where the files that papers exchange keep their list of rows.
_LIST_KEYS = ("sentences", "annotations", "captions", "results", "data")


def read_text(path: FilePath) -> str:
    try:
        text = Path(path).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise HalluGuardError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise HalluGuardError(f"{path} is not UTF-8 text; save it as UTF-8.") from None
    if not text or text.isspace():
        raise HalluGuardError(f"{path} is empty.")
    return text


def read_json(path: FilePath, kind: Any) -> Any:
    try:
        return msgspec.json.decode(read_text(path), type=kind, strict=False)
    except msgspec.DecodeError as error:
        raise HalluGuardError(f"Cannot read {path}: {error}.") from None


def read_rows[Row: msgspec.Struct](path: FilePath, kind: type[Row]) -> Iterator[tuple[str, Row]]:
    """Each row with its place, such as "answers.csv, line 3". Names of columns count in any letter case."""
    suffix, count = Path(path).suffix.lower(), 0
    rows = _parquet(path) if suffix == ".parquet" else _csv(path, kind) if suffix in (".csv", ".tsv") else _json(path)
    for place, row in rows:
        try:
            named = {_column(name): value for name, value in row.items()} if isinstance(row, dict) else row
            yield f"{path}, {place}", msgspec.convert(named, kind, strict=False)
        except msgspec.ValidationError as error:
            raise HalluGuardError(f"{path}, {place}: {error}.") from None
        count += 1
    if not count:
        raise HalluGuardError(f"{path} has no rows.")


def _column(name: str) -> str:
    return name.strip().lower().replace(" ", "_")


def _json(path: FilePath) -> Iterator[tuple[str, Any]]:
    text = read_text(path)
    try:
        document = msgspec.json.decode(text)
    except msgspec.DecodeError as error:
        if text.lstrip().startswith(("[", "{\n")):
            raise HalluGuardError(f"Cannot read {path}: {error}.") from None
        yield from _json_lines(path, text)
        return
    if isinstance(document, dict):
        document = next((document[key] for key in _LIST_KEYS if isinstance(document.get(key), list)), document)
    for number, row in enumerate(document if isinstance(document, list) else [document], 1):
        yield f"row {number}", row


def _json_lines(path: FilePath, text: str) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                yield f"line {number}", msgspec.json.decode(line)
        except msgspec.DecodeError as error:
            raise HalluGuardError(f"{path}, line {number}: {error}.") from None


def _csv(path: FilePath, kind: type[msgspec.Struct]) -> Iterator[tuple[str, Any]]:
    text = read_text(path)
    required = {field.name for field in msgspec.structs.fields(kind) if field.required}
    for separator in ",;\t|":  # the right one is that under which some row is the header
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        if header := next((row for row in reader if required <= set(map(_column, row))), None):
            break
    else:
        raise HalluGuardError(f"{path} has no header row with the columns {', '.join(sorted(required))}.")
    if twice := [name for name in required if list(map(_column, header)).count(name) > 1]:
        raise HalluGuardError(f"{path} has the column {twice[0]} twice.")
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells[len(header) :]):
            raise HalluGuardError(
                f"{path}, line {reader.line_num}: more cells than columns; quote text with {separator!r}."
            )
        if any(cells) and row != header:
            yield f"line {reader.line_num}", dict(zip(header, cells, strict=False))


def _parquet(path: FilePath) -> Iterator[tuple[str, Any]]:
    import pyarrow.parquet  # slow to import, and only corrections come in it

    try:
        rows = (row for batch in pyarrow.parquet.ParquetFile(path).iter_batches(64) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield f"row {number}", row
    except (OSError, pyarrow.ArrowException) as error:
        raise HalluGuardError(f"Cannot read {path}: {error}") from None
