"""The options of every command that loads a model."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from typing import Annotated, Any, Literal

from typer import Option

Dtype = Literal["auto", "bfloat16", "float16", "float32"]
_option = partial(Option, rich_help_panel="Loading")


@dataclass(frozen=True)
class Loading:
    device: Annotated[str, _option(help="cpu, cuda, cuda:1, mps, or auto.")] = "auto"
    dtype: Annotated[Dtype, _option(help="auto is the checkpoint's, and float32 on a CPU.")] = "auto"
    revision: Annotated[str | None, _option(help="A branch, tag or commit of the checkpoint.")] = None
    bits: Annotated[Literal["4", "8"] | None, _option(help="Quantise with bitsandbytes while loading.")] = None
    max_tiles: Annotated[int | None, _option(help="The most tiles that a photo is split into.", min=1)] = None
    max_pixels: Annotated[int | None, _option(help="The most pixels that a photo keeps.", min=1)] = None

    def open(self, name: str) -> tuple[Any, Any, dict[str, Any]]:
        """The model, its processor and the processor's options."""
        import transformers

        from hf_halluguard.runtime.loading import image_limits, load

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        model, processor = load(name, self.device, self.dtype, self.revision, int(self.bits) if self.bits else None)
        return model, processor, image_limits(processor, self.max_tiles, self.max_pixels)


def with_loading_options(command: Callable[..., None]) -> Callable[..., None]:
    """typer sees the fields of `Loading` as options, and the command gets them as its first argument."""
    shared, (_, *own) = inspect.signature(Loading).parameters, inspect.signature(command).parameters.values()

    @wraps(command)
    def run(**values: Any) -> None:
        command(Loading(**{name: values.pop(name) for name in shared}), **values)

    parameters = [*own, *shared.values()]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
