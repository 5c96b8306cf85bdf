"""One forward pass with the methods' edits in it: the hooks in the decoder's layers and attention."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from hf_halluguard.errors import HalluGuardError
from hf_halluguard.methods.base import Processor
from hf_halluguard.runtime.attention import Keys, attend, numerics_of
from hf_halluguard.runtime.cache import RidingCache
from hf_halluguard.runtime.intercept import intercept
from hf_halluguard.runtime.layout import Layout

# A thread-local, and not a context variable, because torch.compile can read one.
_local = threading.local()


class _DeepEnough(Exception):
    """Ends a pass at the layer whose output it carries."""


class Hooks:
    """For each layer, the processors' hooks that run there."""

    def __init__(self, processors: Sequence[Processor], layers: int) -> None:
        def in_layers(attribute: str) -> list[list[Processor]]:
            return [[each for each in processors if layer in getattr(each, attribute)] for layer in range(layers)]

        self.scores, self.weights = in_layers("score_layers"), in_layers("weight_layers")
        self.outputs, self.mlps = in_layers("output_layers"), in_layers("mlp_layers")
        # Only then may faster code stand in for the model's: a guard that only reads changes not even a rounding.
        self.edits = any(self.scores) or any(self.outputs) or any(self.mlps)
        self.attention_layers = {layer for layer in range(layers) if self.scores[layer] or self.weights[layer]}


@dataclass
class Forward:
    """What the hooks need to know during one forward pass."""

    hooks: Hooks
    keys: Keys
    width: int  # Q: how many of the pass's last positions are edited
    read_layer: Callable[[int, Tensor], None] | None = None  # sees every layer's whole output
    cache: RidingCache | None = None  # set when companion rows ride under the real ones
    riders: Sequence[Keys] = ()
    around: Callable[..., Any] | None = None  # takes each attention call, after the layer's number and its kernel
    layer: int | None = None  # None outside the decoder's layers, as in the vision tower
    reached: set[int] = field(default_factory=set)
    attended: set[int] = field(default_factory=set)

    def run(self, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        _local.forward = self
        try:
            outputs = forward(**inputs)
        finally:
            _local.forward = None
        expected = self.reached if self.riders else self.hooks.attention_layers if self.width else set()
        if len(self.reached) < len(self.hooks.scores) or expected - self.attended:
            raise HalluGuardError(
                "The guard could not act: this model's layers or attention bypass transformers' usual interface; "
                "use the checkpoint's transformers-native version, without fused or exported layers."
            )
        return outputs

    def run_to(self, last: int, forward: Callable[..., Any], inputs: dict[str, Any]) -> Tensor:
        """That layer's output. No later one runs."""

        def stop(layer: int, hidden: Tensor) -> None:
            if layer == last:
                raise _DeepEnough(hidden)

        try:
            replace(self, read_layer=stop).run(forward, inputs)
        except _DeepEnough as reached:
            return reached.args[0]
        raise HalluGuardError(f"This model has no layer {last}.")

    def edit_hidden(self, hidden: Tensor, edits: Sequence[Callable[[int, Tensor], Tensor]], layer: int) -> Tensor:
        if not edits or not self.width:
            return hidden
        rows = len(hidden) // (1 + len(self.riders))
        edited = place = hidden[:rows, -self.width :]
        for edit in edits:
            edited = edit(layer, edited)
        if edited.shape == hidden.shape:
            return edited
        if hidden.requires_grad or edited.requires_grad:
            hidden = hidden.clone()
            place = hidden[:rows, -self.width :]
        place.copy_(edited)
        return hidden

    def attention(
        self,
        kernel: Callable[..., Any],
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        assert self.layer is not None
        self.attended.add(self.layer)
        replaces = self.cache is not None or self.hooks.edits
        implementation = module.config._attn_implementation
        is_cpu_step = query.is_cpu and query.shape[2] == 1 and implementation == "sdpa"  # where `attend` is faster
        if not (self.riders or self.layer in self.hooks.attention_layers or (replaces and is_cpu_step)):
            return kernel(module, query, key, value, *args, **kwargs)
        numerics = numerics_of(module, kwargs)
        window, width = kwargs.get("sliding_window"), min(self.width, query.shape[2])
        queries = query.chunk(1 + len(self.riders)) if self.riders else (query,)

        mask = args[0] if args else kwargs.get("attention_mask")
        if isinstance(mask, Tensor) and mask.ndim == 4:
            mask = mask[: len(key), :, -width:, : key.shape[2]]
        else:  # the kernel would infer it, or has a form of its own
            mask = self.keys.mask(key.shape[2], width, window, key.device)
        edited = queries[0] if width == query.shape[2] else queries[0][:, :, -width:]
        output, weights = self._attend_edited(edited, key, value, mask, numerics)

        if not replaces:
            return kernel(module, query, key, value, *args, **kwargs)
        if self.cache is not None:
            outputs = [output]
            for keys, rider, (own_key, own_value) in zip(self.riders, queries[1:], self.cache.latest[1:], strict=True):
                own_mask = keys.mask(own_key.shape[2], 1, window, key.device)
                outputs.append(attend(rider, own_key, own_value, own_mask, *numerics)[0])
            return torch.cat(outputs), None
        weights = weights.to(query.dtype) if weights is not None and implementation == "eager" else None
        if width == query.shape[2]:
            return output, weights
        earlier, earlier_weights = kernel(module, query, key, value, *args, **kwargs)
        if weights is not None:
            weights = torch.cat([earlier_weights[:, :, :-width], weights], dim=2)
        return torch.cat([earlier[:, :-width], output], dim=1), weights

    def _attend_edited(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, numerics: tuple[Any, Any]
    ) -> tuple[Tensor, Tensor | None]:
        layer = self.layer
        assert layer is not None
        if layer not in self.hooks.attention_layers:
            return attend(query, key, value, mask, *numerics)
        image = self.keys.image(key.shape[2], key.device)

        def edit(scores: Tensor) -> Tensor:
            for processor in self.hooks.scores[layer]:
                scores = processor.edit_scores(layer, scores, image)
            return scores

        output, weights = attend(query, key, value, mask, *numerics, edit)
        assert weights is not None
        for processor in self.hooks.weights[layer]:
            processor.read_weights(layer, weights, image)
        return output, weights


@contextmanager
def hooked(layout: Layout, hooks: Hooks) -> Iterator[None]:
    """Put the hooks in place. They do nothing outside `Forward.run`, and so nothing in other threads."""
    with ExitStack() as stack:
        stack.enter_context(intercept(AttentionInterface, "get_interface", _choose_attention))
        for index, layer in enumerate(layout.layers):
            stack.enter_context(intercept(layer, "forward", partial(_run_layer, index)))
            if hooks.mlps[index]:
                stack.enter_context(intercept(layout.mlp(index), "forward", partial(_run_mlp, index)))
        yield


def _choose_attention(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Callable[..., Any]:
    kernel, forward = original(*args, **kwargs), getattr(_local, "forward", None)
    if forward is None or forward.layer is None:
        return kernel
    if forward.riders or (forward.width and (forward.hooks.attention_layers or forward.hooks.edits)):
        kernel = partial(forward.attention, kernel)
    return partial(forward.around, forward.layer, kernel) if forward.around else kernel


def _run_layer(index: int, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    forward = getattr(_local, "forward", None)
    if forward is None:
        return original(*args, **kwargs)
    forward.layer = index
    output = original(*args, **kwargs)
    forward.layer = None
    forward.reached.add(index)
    hidden = output[0] if isinstance(output, tuple) else output
    hidden = forward.edit_hidden(hidden, [each.edit_output for each in forward.hooks.outputs[index]], index)
    if forward.read_layer:
        forward.read_layer(index, hidden)
    return (hidden, *output[1:]) if isinstance(output, tuple) else hidden


def _run_mlp(index: int, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    hidden, forward = original(*args, **kwargs), getattr(_local, "forward", None)
    if forward is None:
        return hidden
    return forward.edit_hidden(hidden, [each.edit_mlp for each in forward.hooks.mlps[index]], index)
