"""The registry of methods. It names them without importing them, so that `--help` loads no torch."""

from importlib import import_module
from typing import TYPE_CHECKING

from hf_halluguard.errors import HalluGuardError

if TYPE_CHECKING:
    from hf_halluguard.methods.base import Method

# The keyword's value, which is also the file's name -> the class in that file.
METHODS = {
    "savae": "SAVAE",
    "tlvs": "TLVS",
    "verify": "Verify",
    "gains": "Gains",
    "steer": "Steer",
    "contrast": "Contrast",
    "stop": "Stop",
    "monitor": "Monitor",
    "devils": "Devils",
    "pai": "PAI",
    "vcd": "VCD",
    "vista": "VISTA",
}
AUTO = "auto"
NAMES = (AUTO, *METHODS)


def known_name(name: str) -> str:
    """The name as the registry spells it."""
    if name.strip().lower() not in NAMES:
        raise HalluGuardError(f"Unknown method {name!r}; the known ones are {', '.join(NAMES)}.")
    return name.strip().lower()


def method_class(name: str) -> type[Method]:
    return getattr(import_module(f"{__name__}.{name}"), METHODS[name])
