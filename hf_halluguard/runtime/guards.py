"""From the keyword's value to methods and the calibration that they run with."""

import os
import shlex
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from hf_halluguard.artifacts import lookup
from hf_halluguard.artifacts.calibration import Calibration
from hf_halluguard.errors import ArtifactError, HalluGuardError
from hf_halluguard.methods import AUTO, METHODS, NAMES, known_name, method_class
from hf_halluguard.methods.base import Method
from hf_halluguard.runtime.layout import Layout

type Guard = str | Method | Mapping[str, Any] | Sequence[Guard]
Artifacts = str | os.PathLike[str] | Calibration | None

# model -> what it was asked for (None: the usual lookup) -> what was found
_found: WeakKeyDictionary[Any, dict[Any, Calibration | None]] = WeakKeyDictionary()


def forget_calibrations() -> None:
    _found.clear()


def resolve(layout: Layout, guard: Guard, artifacts: Artifacts) -> tuple[list[Method], Calibration | None]:
    parts = parse(guard)
    calibration = None
    if artifacts is not None or any(isinstance(part, str) or part.uses_calibration for part in parts):
        calibration = calibration_for(layout, artifacts)
    methods: list[Method] = []
    for part in parts:
        if isinstance(part, Method) and not part.needs_calibration:
            methods.append(part)
        elif calibration is None:
            raise ArtifactError(f"No calibration was found for {layout.name or 'this model'}; {_remedy(layout)}")
        elif isinstance(part, Method) and part.name in calibration.config.settings:
            methods.append(part)
        elif part == AUTO and calibration.config.recipe:
            methods += [_from_dict(entry) for entry in calibration.config.recipe]
        else:
            name = part if isinstance(part, str) else part.name
            raise ArtifactError(f"This model's calibration does not cover {name}; {_remedy(layout)}")
    watching = [method for method in methods if method.name == "monitor"][:1]  # auto may have brought one
    methods = [method for method in methods if method.name != "monitor"] + watching
    names = [method.name for method in methods]
    if twice := [name for name in names if names.count(name) > 1]:
        raise HalluGuardError(f"{twice[0]} is asked for twice, which would double its strength.")
    return methods, calibration


def parse(guard: Guard) -> list[Method | str]:
    """Methods, and "auto", which stays a name until there is a calibration."""
    if isinstance(guard, Method):
        return [guard]
    if isinstance(guard, str):
        return [AUTO if (name := known_name(guard)) == AUTO else method_class(name)()]
    if isinstance(guard, Mapping):
        return [_from_dict(guard)]
    if isinstance(guard, list | tuple) and guard:
        return [part for each in guard for part in parse(each)]
    raise HalluGuardError(f"halluguard takes a method, one of {', '.join(NAMES)}, or a list of them, not {guard!r}.")


def calibration_for(layout: Layout, artifacts: Artifacts = None) -> Calibration | None:
    if not isinstance(artifacts, str | os.PathLike | Calibration | None):
        raise HalluGuardError(f"halluguard_artifacts takes a folder, a Hub repo or a Calibration, not {artifacts!r}.")
    found = _found.setdefault(layout.model, {})
    if isinstance(artifacts, Calibration):
        calibration: Calibration | None = artifacts
    else:
        if artifacts not in found:
            found[artifacts] = Calibration.from_pretrained(artifacts) if artifacts else lookup.find(layout.checkpoint())
        calibration = found[artifacts]
    if calibration and (made_for := calibration.config.base_model).shape != layout.shape:
        raise ArtifactError(
            f"The calibration is for {made_for.name} ({made_for.shape}), and this model has {layout.shape}."
        )
    return calibration


def _from_dict(entry: Mapping[str, Any]) -> Method:
    name = known_name(str(entry.get("method")))
    if name == AUTO:
        raise HalluGuardError("auto takes no settings; name its methods instead.")
    return method_class(name).from_settings({key: value for key, value in entry.items() if key != "method"})


def _remedy(layout: Layout) -> str:
    ready = [name for name in METHODS if not method_class(name)().needs_calibration]
    command = f"hf-halluguard calibrate {shlex.quote(layout.name or 'MODEL')} --images DIR"
    return f"run `{command}` on a folder of photos, or use a method that needs none: {', '.join(ready)}."
