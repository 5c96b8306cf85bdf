"""Tables and text for the terminal."""

import json
import re
from collections.abc import Mapping
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_METHODS_A_TABLE = 4


def printable(text: str) -> str:
    """With escape sequences, which a terminal would obey, spelled out."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def side_by_side(texts: Mapping[str, str]) -> None:
    columns = (Column(_text(label), ratio=1, overflow="fold") for label in texts)
    table = Table(*columns, box=box.SIMPLE_HEAD, expand=True)
    table.add_row(*map(_text, texts.values()))
    Console().print(table)


def print_json(content: Any) -> None:
    print(json.dumps(content, indent=2))


def print_scores(rows: Mapping[str, Mapping[str, float]], title: str, digits: int = 1) -> None:
    """A column for each method. The measures named x_low and x_high share a line, as a range."""
    console, labels = Console(), list(rows)
    console.print(_text(title))
    for start in range(0, len(labels), _METHODS_A_TABLE):
        cells = {label: _cells(rows[label], digits) for label in labels[start : start + _METHODS_A_TABLE]}
        columns = (Column(_text(label), justify="right", overflow="fold") for label in cells)
        table = Table(Column("", no_wrap=True), *columns, box=box.SIMPLE_HEAD)
        for name in dict.fromkeys(name for each in cells.values() for name in each):
            table.add_row(_text(name), *(each.get(name, "") for each in cells.values()))
        console.print(table)


def _cells(scores: Mapping[str, float], digits: int) -> dict[str, str]:
    cells = {}
    for name, value in scores.items():
        if name.endswith("_low"):
            stem = name.removesuffix("_low")
            cells[f"{stem} range"] = f"{value:.{digits}f} to {scores[f'{stem}_high']:.{digits}f}"
        elif not name.endswith("_high"):
            cells[name] = str(value) if isinstance(value, int) else f"{value:.{digits}f}"
    return cells


def _text(text: str) -> Text:
    return Text(printable(text))
