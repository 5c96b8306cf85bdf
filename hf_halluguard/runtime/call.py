"""One guarded call of generate. transformers runs the loop; this follows it from one forward pass to the next."""

import copy
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_halluguard.errors import HalluGuardError
from hf_halluguard.methods.base import Choice, CompanionKind, Processor
from hf_halluguard.runtime.aside import PromptAside
from hf_halluguard.runtime.attention import Keys
from hf_halluguard.runtime.cache import RidingCache, can_carry_riders, can_drop_last
from hf_halluguard.runtime.companion import Companion
from hf_halluguard.runtime.compat import CACHE
from hf_halluguard.runtime.forward import Forward, Hooks, hooked
from hf_halluguard.runtime.intercept import intercept
from hf_halluguard.runtime.layout import Layout
from hf_halluguard.runtime.products import weights_first
from hf_halluguard.runtime.prompt import TOKEN_TYPES, Prompt

_local = threading.local()
Run = Callable[..., Any]


def active_call() -> GuardedCall | None:
    return getattr(_local, "call", None)


class GuardedCall:
    def __init__(
        self,
        layout: Layout,
        prompt: Prompt,  # with one row for each beam or return sequence
        processors: Sequence[Processor],
        companions: Mapping[CompanionKind, Companion],
        beams: int,
        copies: int,  # rows for each prompt
    ) -> None:
        self.layout, self.prompt, self.processors, self.companions = layout, prompt, processors, companions
        self.beams, self.copies, self.rows, self.dtype = beams, copies, len(prompt.image), layout.model.dtype
        self.hooks = Hooks(processors, layout.shape.layers)
        self.stepwise = any(processor.stepwise for processor in processors)
        self.editors = [each for each in processors if type(each).edit_logits is not Processor.edit_logits]
        self.has_image = prompt.image.any(-1, keepdim=True)
        self.visible = None if prompt.visible.all() else prompt.visible
        self.image = prompt.image.float()
        self.tokens = prompt.image.new_zeros(self.rows, 0, dtype=torch.long)  # generated so far
        self.end = 0  # positions that have passed through the model
        self.traces: list[dict[str, list[Tensor]]] = [{name: [] for name in each.traces} for each in processors]
        self.compile_options: dict[str, Any] | None = None
        self._compiled: Run | None = None
        self._static_lengths: set[int] = set()

    @contextmanager
    def following(self) -> Iterator[None]:
        model = self.layout.model
        with (
            hooked(self.layout, self.hooks),
            intercept(model, "forward", partial(_dispatch, model, "_forward")),
            intercept(model, "prepare_inputs_for_generation", partial(_dispatch, model, "_prepare")),
            intercept(model, "get_compiled_call", partial(_dispatch, model, "_compile")),
        ):
            try:
                _local.call = self
                yield
            finally:
                _local.call = None
        if self.end < self.prompt.length:
            raise HalluGuardError("The guard could not act: this decoding loop never called the model on the prompt.")

    def _compile(self, original: Run, config: Any) -> Run:
        """Only the model goes into the graph, and not the bookkeeping around it."""
        default = getattr(self.layout.model.generation_config, "compile_config", None)
        self.compile_options = (config or default or self.layout.model._default_compile_config()).to_dict()
        return self.layout.model.__call__

    def _prepare(self, original: Run, input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.stepwise and self.end >= self.prompt.length:
            tokens = input_ids[:, -(self.tokens.shape[1] + 1) :].to(self.tokens.device)
            if self.beams > 1:
                self._follow_beams(tokens[:, :-1])
            self.tokens = tokens
        return original(input_ids, *args, **kwargs)

    def _follow_beams(self, histories: Tensor) -> None:
        """A beam's parent is the row that had its history. Rows with the same history have the same state."""
        shape = (self.rows // self.beams, self.beams, histories.shape[1])
        same = (histories.reshape(shape)[:, :, None] == self.tokens.reshape(shape)[:, None]).all(-1)
        first_rows = torch.arange(0, self.rows, self.beams, device=same.device)[:, None]
        parents = (same.int().argmax(-1) + first_rows).flatten()
        for processor in self.processors:
            processor.reorder(parents)
        for companion in self.companions.values():
            companion.cache.reorder_cache(parents)

    def _forward(self, run: Run, **inputs: Any) -> Any:
        prefilling, start = self.end < self.prompt.length, self._cached(inputs.get(CACHE))
        tokens = inputs["input_ids"] if inputs.get("input_ids") is not None else inputs["inputs_embeds"]
        if start >= self.prompt.length > self.end:
            raise HalluGuardError("The cache already holds the whole prompt; pass the conversation with its new turn.")
        if start and not self.end and self.image[:, :start].any() and any(p.reads_prompt for p in self.processors):
            raise HalluGuardError("This method reads the image's hidden states, so it cannot start from a cache.")
        self.end = start + tokens.shape[1]
        width = max(0, min(tokens.shape[1], self.end - self.prompt.length + 1))
        if self.compile_options is not None and self._compiled is None and not prefilling:
            self._compiled = torch.compile(run, **self.compile_options)
        if self._compiled is not None:
            layers = [layer for layer in inputs[CACHE].layers if hasattr(layer, "get_mask_sizes")]
            self._static_lengths = {layer.get_mask_sizes(1)[0] for layer in layers}
        if prefilling:
            outputs = self._prefill(run, inputs, start, width)
        elif self.companions and self._can_ride(inputs):
            outputs = self._ride(self._compiled or run, inputs)
        else:
            with self._faster(self.rows * width) if self.hooks.edits else nullcontext():
                outputs = self._pass(width).run(self._compiled or run, inputs)
            for companion in self.companions.values():
                companion.logits = run(**companion.step_inputs(inputs)).logits[:, -1]
        if width and self.stepwise:
            self._choose(outputs)
        return outputs

    def _cached(self, cache: Any) -> int:
        length = 0 if cache is None else cache.get_seq_length()
        # A static cache counts on the device, and reading that at every step would wait for it.
        return self.end if self.end and isinstance(length, Tensor) else int(length)

    def _pass(self, width: int, **options: Any) -> Forward:
        if width:
            for processor in self.processors:
                processor.begin(self.tokens, width)
        image = self.image
        for processor in self.processors:
            image = image if processor.key_weights is None else image * processor.key_weights
        forward = Forward(self.hooks, Keys(self.end, self.visible, image), width, **options)
        for length in self._static_lengths:
            forward.keys.image(length, image.device)  # now, so that `end` stays out of the compiled graph
        return forward

    def _prefill(self, run: Run, inputs: dict[str, Any], start: int, width: int) -> Any:
        readers = [processor for processor in self.processors if processor.reads_prompt]

        def read_layer(layer: int, hidden: Tensor) -> None:
            for processor in readers:
                processor.read_prompt(layer, hidden, self.end - hidden.shape[1])

        if width:
            for kind, companion in self.companions.items():
                companion.prefill(partial(self._companion_prefill, run, kind), self.rows)
        first = self._pass(width, read_layer=read_layer)
        askers = [processor for processor in self.processors if width and processor.reads_aside]
        if askers:
            aside = PromptAside(self.layout, run, self.prompt, inputs.get("position_ids"), self.copies)
            first.around = aside.keep
        rehearses = width and any(processor.rehearses for processor in self.processors)
        outputs = self._rehearsed(first, run, inputs) if rehearses else first.run(run, inputs)
        for processor in askers:
            processor.read_aside(aside)
        return outputs

    def _rehearsed(self, first: Forward, run: Run, inputs: dict[str, Any]) -> Any:
        cache = inputs.get(CACHE)
        last_only = (
            can_drop_last(cache, self.end)
            and self.layout.prompt_is_causal
            and not _records(inputs)
            and not self.prompt.image[:, -1].any()
            and (inputs.get("attention_mask") is None or isinstance(inputs["attention_mask"], Tensor))
        )
        choice = self._choice(first.run(run, inputs if last_only else inputs | {CACHE: copy.deepcopy(cache)}))
        for processor in self.processors:
            processor.rehearse(choice)
        if last_only:
            inputs[CACHE].crop(-1)
        return self._pass(first.width).run(run, _last_token(inputs) if last_only else inputs)

    def _companion_prefill(self, run: Run, kind: CompanionKind, inputs: dict[str, Any]) -> Any:
        def read_layer(layer: int, hidden: Tensor) -> None:
            for processor in self.processors:
                if processor.companion == kind:
                    processor.read_companion(layer, hidden[:, -1].repeat_interleave(self.rows // len(hidden), dim=0))

        if self.layout.model._supports_logits_to_keep():
            inputs["logits_to_keep"] = 1
        return Forward(self.hooks, Keys(0, None), 0, read_layer).run(run, inputs)

    def _can_ride(self, inputs: Mapping[str, Any]) -> bool:
        return (
            can_carry_riders(inputs.get(CACHE), self.layout.shape.layers)
            and inputs.get("position_ids") is not None
            and not _records(inputs)
        )

    def _ride(self, run: Run, inputs: dict[str, Any]) -> Any:
        """Decoding is bound by reading the weights, so the companions' rows go through with the real ones."""
        companions, real_cache = list(self.companions.values()), inputs[CACHE]
        cache = RidingCache(real_cache, [companion.cache for companion in companions])
        riders = [companion.advance() for companion in companions]
        if self._compiled is not None:
            for keys, companion in zip(riders, companions, strict=True):
                keys.mask(companion.cache.get_mask_sizes(1, 0)[0], 1, None, self.image.device)
        stacked = {
            name: value.repeat(1 + len(companions), 1)
            for name in ("input_ids", "attention_mask", *TOKEN_TYPES)
            if isinstance(value := inputs.get(name), Tensor) and value.ndim == 2
        }
        positions = inputs["position_ids"]
        positions = positions.expand(*positions.shape[:-2], self.rows, 1)
        stacked["position_ids"] = torch.cat([positions, *(each.positions(positions) for each in companions)], dim=-2)
        with self._faster(self.rows * len(cache.caches)):
            outputs = self._pass(1, cache=cache, riders=riders).run(run, inputs | stacked | {CACHE: cache})
        outputs["logits"], *shares = outputs.logits.split(self.rows)
        outputs[CACHE] = real_cache
        for companion, logits in zip(companions, shares, strict=True):
            companion.logits = logits[:, -1]
        return outputs

    def _faster(self, rows: int) -> AbstractContextManager[None]:
        return nullcontext() if self._compiled else weights_first(rows, self.dtype, self.image.device)

    def _choice(self, outputs: Any) -> Choice:
        device = self.tokens.device
        companions = {kind: companion.logits.to(device) for kind, companion in self.companions.items()}
        return Choice(self.tokens, outputs.logits[:, -1].to(device, torch.float32), companions)

    def _choose(self, outputs: Any) -> None:
        choice = self._choice(outputs)
        for processor, traces in zip(self.processors, self.traces, strict=True):
            for name, value in processor.read_choice(choice).items():
                traces[name].append(value)
        logits = choice.logits
        for processor in self.editors:
            logits = processor.edit_logits(logits, choice)
        if self.editors:
            outputs["logits"] = torch.where(self.has_image, logits, choice.logits)[:, None]


def _dispatch(model: Any, handler: str, original: Run, *args: Any, **kwargs: Any) -> Any:
    call = active_call()
    if call is None or call.layout.model is not model:
        return original(*args, **kwargs)
    return getattr(call, handler)(original, *args, **kwargs)


def _records(inputs: Mapping[str, Any]) -> bool:
    """Whether the caller gets the layers' outputs back, which must then be those of the real rows alone."""
    return any(value for name, value in inputs.items() if name.startswith("output_"))


def _last_token(inputs: Mapping[str, Any]) -> dict[str, Any]:
    last = {name: inputs[name] for name in (CACHE, "use_cache", "return_dict") if name in inputs}
    last |= {name: inputs[name][:, -1:] for name in ("input_ids", "inputs_embeds") if inputs.get(name) is not None}
    if inputs.get("position_ids") is not None:
        last["position_ids"] = inputs["position_ids"][..., -1:]
    if (mask := inputs.get("attention_mask")) is not None:
        last["attention_mask"] = mask[:, :, -1:] if mask.ndim == 4 else mask
    return last
