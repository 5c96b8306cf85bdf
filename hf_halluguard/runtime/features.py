"""Each photo goes through the vision tower once, however many methods, settings and questions use it."""

import inspect
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from hf_halluguard.runtime.intercept import intercept
from hf_halluguard.runtime.layout import bare_model, generating_model

Features = dict[str, Any]  # the fields of get_image_features' output that the decoder gets
_FIELDS = ("pooler_output", "deepstack_features")
_local = threading.local()
_TEMPORARY_BYTES = 4 << 30  # holds a calibration's photos, and keeps a huge folder from filling the disk


class FeatureStore:
    """On disk, so that memory does not grow with the number of photos. Without a folder, a temporary one."""

    def __init__(self, model: Any, folder: Path | None) -> None:
        model = bare_model(model)
        # InstructBLIP's features depend on the question, so there is nothing to keep.
        keepable = generating_model(model) is model and hasattr(model.base_model, "get_image_features")
        self.encoder = model.base_model if keepable else None
        self._temporary = None if folder else tempfile.TemporaryDirectory(prefix="hf-halluguard-")
        self.folder = Path(self._temporary.name if self._temporary else str(folder))
        self.folder.mkdir(parents=True, exist_ok=True)
        self._written: deque[Path] = deque()
        self._size = 0

    def get(self, key: str, inputs: Callable[[], Mapping[str, Any]]) -> Features:
        assert self.encoder is not None
        path = self.folder / f"{key}.pt"
        if not path.exists():
            accepted = inspect.signature(self.encoder.get_image_features).parameters
            with torch.no_grad():
                arguments = {name: value for name, value in inputs().items() if name in accepted}
                output = self.encoder.get_image_features(**arguments, return_dict=True)
            with tempfile.NamedTemporaryFile(dir=self.folder, delete=False) as file:
                torch.save({name: getattr(output, name) for name in _FIELDS if hasattr(output, name)}, file)
            Path(file.name).replace(path)
            if self._temporary:
                self._make_room(path)
        return torch.load(path, weights_only=True, map_location=inputs_device(self.encoder))

    def _make_room(self, added: Path) -> None:
        self._written.append(added)
        self._size += added.stat().st_size
        while self._size > _TEMPORARY_BYTES:
            oldest = self._written.popleft()
            self._size -= oldest.stat().st_size
            oldest.unlink()

    @contextmanager
    def replaying(self, pixels: Tensor | None, features: Sequence[Features]) -> Iterator[None]:
        """While it lasts, the model gets these photos' stored features in answer to these pixels."""
        if not features:
            yield
            return
        with intercept(self.encoder, "get_image_features", _replay):
            try:
                _local.batch = pixels, features
                yield
            finally:
                _local.batch = None


def inputs_device(model: Any) -> torch.device:
    """Offloaded weights are on no device, and accelerate fetches inputs from the CPU."""
    return torch.device("cpu") if model.device.type == "meta" else model.device


def _replay(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    known, features = getattr(_local, "batch", None) or (None, [])
    pixels: Any = args[0] if args else kwargs.get("pixel_values")
    if known is None or not (pixels is known or torch.equal(pixels, known)):  # VCD's noised ones are really encoded
        return original(*args, **kwargs)
    output = BaseModelOutputWithPooling(pooler_output=_joined([each["pooler_output"] for each in features]))
    if "deepstack_features" in features[0]:
        by_layer = zip(*(each["deepstack_features"] for each in features), strict=True)
        output["deepstack_features"] = [_joined(layer) for layer in by_layer]
    return output


def _joined(parts: Sequence[Any]) -> Any:
    return torch.cat(list(parts)) if isinstance(parts[0], Tensor) else [item for part in parts for item in part]
