"""Set up a guarded call from generate's arguments, run it, and add the methods' traces to its output."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import StaticCache

from hf_halluguard.artifacts.calibration import Calibration
from hf_halluguard.errors import HalluGuardError
from hf_halluguard.methods.base import CompanionKind, Context, Processor
from hf_halluguard.runtime.blind import blind_state
from hf_halluguard.runtime.cache import growing_cache
from hf_halluguard.runtime.call import GuardedCall
from hf_halluguard.runtime.companion import Companion, noised_prompt
from hf_halluguard.runtime.guards import Guard, resolve
from hf_halluguard.runtime.layout import Layout, id_list
from hf_halluguard.runtime.prompt import Prompt

Steps = Mapping[str, Sequence[Tensor]]  # a trace's name -> its value [R] at each step
_STATIC_STEP = 128  # a companion's static cache grows in such steps, so that calls share one compiled graph
_SPECULATION = ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp")


@dataclass(frozen=True)
class Traces:
    """`out.halluguard`: [sequences, new tokens] each, 0 after a sequence's end, None if no method gives it."""

    sensitivity: Tensor | None = None
    strength: Tensor | None = None
    risk: Tensor | None = None


@dataclass(frozen=True)
class Request:
    """generate's arguments, with its defaults behind them."""

    model: Any
    arguments: Mapping[str, Any]

    def __getitem__(self, name: str) -> Any:
        if name in self.arguments:
            return self.arguments[name]
        passed = getattr(self.arguments.get("generation_config"), name, None)
        return passed if passed is not None else getattr(self.model.generation_config, name, None)

    @property
    def end_token_ids(self) -> list[int]:
        return id_list(self["eos_token_id"])


def guarded_generate(generate: Callable[[], Any], request: Request, guard: Guard, artifacts: Any, mask: Any) -> Any:
    layout = Layout.of(request.model)
    prompt = Prompt.read(layout, request.arguments, mask)
    methods, calibration = resolve(layout, guard, artifacts)
    beams = request["num_beams"] or 1
    copies = max(beams, request["num_return_sequences"] or 1)
    rows = prompt.repeated(copies)
    if prompt.image.any():
        _refuse_what_cannot_be_followed(request)

    @cache
    def blind_rows(layer: int) -> Tensor:
        return blind_state(layout, prompt, marker_ids(layout, calibration), layer).repeat_interleave(copies, dim=0)

    context = Context(
        layout.shape,
        layout.attention_layers,
        layout.model.dtype,
        rows.image,
        layout.lens,
        layout.final_norm,
        blind_rows,
        request.end_token_ids,
        calibration,
        request["max_new_tokens"],
    )
    processors = [method.start(context) for method in methods]
    if not prompt.image.any():
        return _with_traces(
            generate(), [(each, dict.fromkeys(each.traces, ())) for each in processors], prompt, request
        )

    _refuse_speculation(request, processors)
    kinds = {processor.companion for processor in processors if processor.companion is not None}
    companions = {kind: _companion(kind, layout, prompt, rows, calibration, request) for kind in kinds}
    call = GuardedCall(layout, rows, processors, companions, beams, copies)
    with call.following():
        output = generate()
    return _with_traces(output, list(zip(processors, call.traces, strict=True)), prompt, request)


def marker_ids(layout: Layout, calibration: Calibration | None) -> list[int]:
    return [*layout.marker_ids, *(calibration.config.marker_ids if calibration else ())]


def _refuse_what_cannot_be_followed(request: Request) -> None:
    if request["cache_implementation"] == "paged" or "paged" in str(request.model.config._attn_implementation):
        raise HalluGuardError("Paged batching runs the model outside generate's loop; pass a padded batch instead.")
    if request["guidance_scale"] not in (None, 1):
        raise HalluGuardError("guidance_scale runs passes that the guard cannot follow; use halluguard='contrast'.")
    if request["token_healing"]:
        raise HalluGuardError("token_healing rewrites the prompt under the guard; leave it out.")


def _refuse_speculation(request: Request, processors: Sequence[Processor]) -> None:
    stepwise = any(processor.stepwise for processor in processors)
    for name in _SPECULATION:
        if request[name] not in (None, False) and (stepwise or name in _SPECULATION[2:]):
            raise HalluGuardError(
                f"{name} checks several tokens in a pass, which this guard cannot follow; leave it out, "
                "or use 'savae' with assistant_model or prompt_lookup_num_tokens."
            )


def _companion(
    kind: CompanionKind, layout: Layout, prompt: Prompt, rows: Prompt, calibration: Calibration | None, request: Request
) -> Companion:
    config = layout.model.config
    if callable(kind):
        inputs = noised_prompt(layout.model, {**request.arguments, **prompt.inputs}, kind)
        return Companion(inputs, growing_cache(config))
    given = request["cache"] or request["past_key_values"]
    full_attention = set(getattr(layout.text_config, "layer_types", None) or ()) <= {"full_attention"}
    static = (request["cache_implementation"] == "static" or isinstance(given, StaticCache)) and full_attention
    # A static cache cannot gain rows later.
    inputs = (rows if static else prompt).blind(marker_ids(layout, calibration))
    if not static:
        return Companion(inputs, growing_cache(config))
    new_tokens = request["max_new_tokens"] or max(request["max_length"] or 0, 20)
    length = ((inputs["attention_mask"].shape[1] + new_tokens) // _STATIC_STEP + 1) * _STATIC_STEP
    return Companion(inputs, StaticCache(config=config, max_cache_len=length))


def _with_traces(output: Any, traced: Sequence[tuple[Processor, Steps]], prompt: Prompt, request: Request) -> Any:
    if isinstance(output, Tensor):
        return output
    tokens = output.sequences[:, prompt.length if "input_ids" in prompt.inputs else 0 :]
    ends = torch.isin(tokens, tokens.new_tensor(request.end_token_ids))
    live = ends.cumsum(-1) - ends.long() == 0
    rows = torch.arange(len(tokens), device=tokens.device)[:, None].expand_as(tokens)
    if output.get("beam_indices") is not None:  # the row that each token was chosen in
        rows = output.beam_indices.long()
        live &= rows >= 0
    steps = torch.arange(tokens.shape[1], device=tokens.device)
    fields: dict[str, Tensor] = {}
    for processor, traces in reversed(traced):
        gathered = {
            name: torch.stack(list(values)).to(tokens.device)[steps, rows] * live if values else live * 0.0
            for name, values in traces.items()
        }
        fields |= processor.conclude(tokens, gathered)
    output.halluguard = Traces(**fields)
    return output
