"""Make vision-language models describe what is really in the picture. Importing this changes nothing."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hf_halluguard.methods import METHODS

if TYPE_CHECKING:  # for editors and type checkers; at run time a name is imported when it is first used
    from hf_halluguard.artifacts.calibration import Calibration as Calibration
    from hf_halluguard.calibration.pipeline import calibrate as calibrate
    from hf_halluguard.errors import ArtifactError as ArtifactError
    from hf_halluguard.errors import HalluGuardError as HalluGuardError
    from hf_halluguard.evaluation.runner import evaluate as evaluate
    from hf_halluguard.methods.savae import SAVAE as SAVAE
    from hf_halluguard.methods.tlvs import TLVS as TLVS
    from hf_halluguard.runtime.keyword import disable as disable
    from hf_halluguard.runtime.keyword import enable as enable
    from hf_halluguard.runtime.keyword import generate as generate

_MODULES = {
    "enable": "runtime.keyword",
    "disable": "runtime.keyword",
    "generate": "runtime.keyword",
    "set_layout": "runtime.layout",
    "calibrate": "calibration.pipeline",
    "evaluate": "evaluation.runner",
    "flag_risky": "runtime.tokens",
    "Calibration": "artifacts.calibration",
    "HalluGuardError": "errors",
    "ArtifactError": "errors",
    "Method": "methods.base",
    "Processor": "methods.base",
    "SAVAEAttentionProcessor": "methods.savae",
    "TLVSLogitsProcessor": "methods.tlvs",
    **{class_name: f"methods.{name}" for name, class_name in METHODS.items()},
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
