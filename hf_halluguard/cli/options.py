"""The options that commands share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from typer import Argument, Option

from hf_halluguard.errors import HalluGuardError
from hf_halluguard.methods import AUTO, NAMES, known_name

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_MODEL = "A checkpoint on the Hub, or its folder."
_METHOD = f"One of {', '.join(NAMES)}. Settings follow a colon, and + joins methods: savae:alpha=0.3+contrast."


def _loading(text: str, **options: Any) -> Any:
    return Option(help=text, rich_help_panel="Loading", **options)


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

Device = Annotated[str, _loading("cpu, cuda, cuda:1, mps, or auto.")]
Dtype = Annotated[
    Literal["auto", "bfloat16", "float16", "float32"], _loading("auto is the checkpoint's, and float32 on a CPU.")
]
Revision = Annotated[str | None, _loading("A branch, tag or commit of the checkpoint.")]
Bits = Annotated[Literal["4", "8"] | None, _loading("Quantise with bitsandbytes while loading.")]
MaxTiles = Annotated[int | None, _loading("The most tiles that a photo is split into.", min=1)]
MaxPixels = Annotated[int | None, _loading("The most pixels that a photo keeps.", min=1)]


def open_model(
    name: str, device: str, dtype: str, revision: str | None, bits: str | None, tiles: int | None, pixels: int | None
) -> tuple[Any, Any, dict[str, Any]]:
    """The model, its processor and the processor's options."""
    import transformers

    from hf_halluguard.runtime.loading import image_limits, load

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, processor = load(name, device, dtype, revision, int(bits) if bits else None)
    return model, processor, image_limits(processor, tiles, pixels)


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
