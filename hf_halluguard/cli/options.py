"""The options that commands share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
from typer import Argument, Option

from hf_halluguard.errors import HalluGuardError
from hf_halluguard.methods import AUTO, NAMES, known_name

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_MODEL = "A checkpoint on the Hub, or its folder."
_METHOD = f"One of {', '.join(NAMES)}. Settings follow a colon, and + joins methods: savae:alpha=0.3+contrast."

ModelArgument = Annotated[str, Argument(help=_MODEL)]
ModelOption = Annotated[str, Option(help=_MODEL)]
Method = Annotated[str, Option(help=_METHOD)]
Methods = Annotated[list[str] | None, Option("--method", help=f"{_METHOD} May be repeated.")]
Prompt = Annotated[str, Option(help="What to ask about each photo.")]
Artifacts = Annotated[str | None, Option(help="A calibration's folder or Hub repo, in place of the usual one.")]
Annotations = Annotated[list[Path] | None, Option(help="A COCO instances or captions file. May be repeated.")]
Synonyms = Annotated[Path | None, Option(help="A word list with a category and its synonyms on each line.")]
Cache = Annotated[Path | None, Option(help="A folder that keeps the work done, so that a later run reuses it.")]
BatchSize = Annotated[int, Option(min=1, help="Photos at a time, at most.")]
MaxNewTokens = Annotated[int, Option(min=1, help="The longest answer, in tokens.")]
Json = Annotated[bool, Option("--json", help="Print JSON in place of a table.")]


def guard(text: str) -> list[Any]:
    """The keyword's value for "savae:alpha=0.3+contrast". It is checked before any model is loaded."""
    parts: list[Any] = []
    for part in text.split("+"):
        name, *settings = part.split(":")
        parts.append({"method": known_name(name), **dict(map(_setting, settings))} if settings else known_name(name))

    from hf_halluguard.runtime.guards import parse

    return parse(parts)


def guards(texts: Sequence[str] | None) -> list[Any]:
    """Plain generation is in every comparison, so asking for it adds nothing."""
    return [guard(text) for text in texts or [AUTO] if text.strip().lower() != "plain"]


def _setting(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name.strip(), msgspec.json.decode(value.lower())
    except msgspec.DecodeError:
        raise HalluGuardError(f"Cannot read the setting {text!r}; write it like alpha=0.3 or layers=[5,18].") from None
