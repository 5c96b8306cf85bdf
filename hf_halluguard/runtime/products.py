"""Linear layers on a few float32 rows on a CPU, where MKL is up to twice as slow in the usual order."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from hf_halluguard.runtime.intercept import intercept

# A lone row gains with AVX-512 only; with AVX2 its step takes about 15% longer.
_FEW_ROWS = range(1 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 2, 17)
_local = threading.local()


@contextmanager
def weights_first(rows: int, dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    """In this thread, compute x·Wᵀ as (W·xᵀ)ᵀ where that is faster."""
    if rows not in _FEW_ROWS or dtype != torch.float32 or device.type != "cpu":
        yield
        return
    with intercept(nn.Linear, "forward", _linear):
        try:
            _local.active = True
            yield
        finally:
            _local.active = False


def _linear(original: Callable[..., Tensor], layer: nn.Linear, input: Tensor) -> Tensor:
    if not getattr(_local, "active", False) or type(layer.weight) is not nn.Parameter:  # quantised ones have no mm
        return original(layer, input)
    rows = input.reshape(-1, input.shape[-1])
    product = layer.weight @ (torch.cat([rows, rows]) if len(rows) == 1 else rows).T  # one row takes a slower kernel
    output = product.T[: len(rows)].contiguous().view(*input.shape[:-1], len(product))
    return output if layer.bias is None else output + layer.bias
