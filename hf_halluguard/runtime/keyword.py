"""The `halluguard` keyword: a wrapper around transformers' generate."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from transformers import GenerationConfig, GenerationMixin

from hf_halluguard.errors import HalluGuardError
from hf_halluguard.runtime.call import active_call
from hf_halluguard.runtime.generation import Request, guarded_generate
from hf_halluguard.runtime.intercept import intercept

_FIELDS = ("halluguard", "halluguard_artifacts")
_POSITIONAL = (
    "inputs",
    "generation_config",
    "logits_processor",
    "stopping_criteria",
    "prefix_allowed_tokens_fn",
    "synced_gpus",
    "assistant_model",
)

_lock = threading.Lock()
_enabled: ExitStack | None = None
_local = threading.local()


def enable() -> None:
    """Let every model's `generate` take the `halluguard` keyword, until `disable`."""
    global _enabled
    with _lock:
        if _enabled is None:
            _enabled = ExitStack()
            _enabled.enter_context(intercept(GenerationMixin, "generate", _generate))
            _enabled.enter_context(intercept(GenerationConfig, "__init__", _load_config))
            _enabled.enter_context(intercept(GenerationConfig, "to_dict", _dump_config))


def disable() -> None:
    """Undo `enable`."""
    global _enabled
    with _lock:
        if _enabled is not None:
            _enabled.close()
            _enabled = None


def generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    """`model.generate` with the `halluguard` keyword, for this call alone."""
    with enabled():
        return model.generate(*args, **kwargs)


@contextmanager
def enabled() -> Iterator[None]:
    """The keyword for a while, in this thread alone."""
    outer = getattr(_local, "enabled", False)
    with intercept(GenerationMixin, "generate", _generate):
        try:
            _local.enabled = True
            yield
        finally:
            _local.enabled = outer


def _generate(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if not (_enabled or getattr(_local, "enabled", False)):
        return original(model, *args, **kwargs)
    arguments = dict(zip(_POSITIONAL, args, strict=False)) | kwargs
    request = Request(model, arguments)
    guard, artifacts = (request[name] for name in _FIELDS)
    mask = kwargs.pop("halluguard_image_mask", None)
    for name in _FIELDS:
        kwargs.pop(name, None)
    run = partial(original, model, *args, **kwargs)
    if guard is None or guard is False or active_call():  # an assistant's calls inside a guarded one stay plain
        if artifacts is not None and guard is None and "halluguard" not in arguments:
            raise HalluGuardError("halluguard_artifacts is set and halluguard is not; add halluguard='auto'.")
        return run()
    if arguments.get("inputs") is not None:
        arguments["input_ids"] = arguments["inputs"]
    return guarded_generate(run, request, guard, artifacts, mask)


# A config that began as a copy of the model's drops unknown fields when it is loaded, so these two keep ours.
def _load_config(original: Callable[..., Any], config: Any, **kwargs: Any) -> None:
    original(config, **kwargs)
    vars(config).update({name: kwargs[name] for name in _FIELDS if name in kwargs})


def _dump_config(original: Callable[..., Any], config: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    entries = original(config, *args, **kwargs)
    return entries | {"_from_model_config": False} if entries.get("halluguard") else entries
