"""What each guard costs, as ratios to plain generation from interleaved runs."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import CompileConfig

from hf_halluguard.evaluation.benchmark import PLAIN, Scores
from hf_halluguard.evaluation.runner import label_of
from hf_halluguard.evaluation.workloads import Workload, random_calibration
from hf_halluguard.progress import track
from hf_halluguard.runtime.generation import marker_ids
from hf_halluguard.runtime.guards import Artifacts, Guard, calibration_for
from hf_halluguard.runtime.keyword import enabled
from hf_halluguard.runtime.layout import Layout
from hf_halluguard.runtime.prompt import Prompt

Run = Callable[..., Any]
_MEMORY_TOKENS = 4
_SYNCS = ("aten::_local_scalar_dense", "aten::nonzero", "aten::equal")  # the host waits for their result


def measure(
    workload: Workload,
    guards: Sequence[Guard],
    artifacts: Artifacts,
    new_tokens: int,
    rounds: int,
    beams: int = 1,
    baselines: bool = True,
    compiled: bool = False,
) -> dict[str, Scores]:
    """Each ratio is the median over the rounds, with its quartiles."""
    layout = Layout.of(workload.model)
    calibration = calibration_for(layout, artifacts) or random_calibration(layout)
    eager = partial(workload.run, do_sample=False, num_beams=beams)
    run = partial(eager, **_compiling()) if compiled else eager
    runs: dict[str, Run] = {PLAIN: partial(run, halluguard=False)}
    runs |= {label_of(guard): partial(run, halluguard=guard, halluguard_artifacts=calibration) for guard in guards}
    if baselines and beams == 1:  # transformers' second pass does not follow beams
        blind = Prompt.read(layout, workload.inputs).blind(marker_ids(layout, calibration))["input_ids"]
        runs["two passes"] = partial(eager, halluguard=False, guidance_scale=1.1, negative_prompt_ids=blind)
        runs["two eager passes"] = partial(_with_full_attention, layout, runs["two passes"])

    times: dict[str, list[tuple[float, float]]] = {label: [] for label in runs}
    with enabled():
        for each in runs.values():
            _timed(each, new_tokens if compiled else _MEMORY_TOKENS)
        for number in track(range(rounds), "Timing"):
            for label in np.random.default_rng(number).permutation(list(runs)):
                times[label].append(_timed(runs[label], new_tokens))
        memory = {label: _peak_bytes(each, layout.model.device) for label, each in runs.items() if not compiled}
        counts = {label: _step_counts(each) for label, each in runs.items() if not compiled}
    rows = {}
    for label, seconds in times.items():
        first, step = 1000 * np.median(seconds, axis=0)
        rows[label] = {"first_token_ms": float(first), "token_ms": float(step)}
        for name, ratios in zip(("first_token", "token"), (np.array(seconds) / times[PLAIN]).T, strict=True):
            quartiles = np.percentile(ratios, [50, 25, 75]).tolist()
            rows[label] |= dict(zip((name, f"{name}_low", f"{name}_high"), quartiles, strict=True))
        if memory:
            rows[label] |= {"peak_memory": memory[label] / memory[PLAIN], **counts[label]}
    return rows


def _timed(run: Run, new_tokens: int) -> tuple[float, float]:
    """Seconds to the first token, and for each after it."""
    moments = [time.perf_counter()]

    def clock(input_ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        if not input_ids.is_cpu:
            torch.accelerator.synchronize()
        moments.append(time.perf_counter())
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)

    run(min_new_tokens=new_tokens, max_new_tokens=new_tokens, stopping_criteria=[clock])
    return moments[1] - moments[0], float(np.diff(moments[1:]).mean())


def _peak_bytes(run: Run, device: torch.device) -> int:
    """Beyond the weights, which would hide any difference."""
    if device.type != "cpu":
        torch.accelerator.reset_peak_memory_stats()
        before = torch.accelerator.memory_allocated()
        _timed(run, _MEMORY_TOKENS)
        return torch.accelerator.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        _timed(run, _MEMORY_TOKENS)
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


class _Counter(TorchDispatchMode):
    """A stopping criterion that counts each step's operators, less those that only make a view."""

    def __init__(self) -> None:
        super().__init__()
        self.steps = [{"operators": 0, "syncs": 0}]

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.steps[-1]["operators"] += not operator.is_view
        self.steps[-1]["syncs"] += operator.name() in _SYNCS
        return operator(*args, **kwargs or {})

    def __call__(self, input_ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        self.steps.append({"operators": 0, "syncs": 0})
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)


def _step_counts(run: Run) -> dict[str, int]:
    with _Counter() as counter:
        run(min_new_tokens=3, max_new_tokens=3, stopping_criteria=[counter])
    return counter.steps[2]


def _with_full_attention(layout: Layout, run: Run, **options: Any) -> None:
    usual = layout.text_config._attn_implementation
    layout.model.get_decoder().set_attn_implementation("eager")
    try:
        run(**options)
    finally:
        layout.model.get_decoder().set_attn_implementation(usual)


def _compiling() -> dict[str, Any]:
    config = CompileConfig(fullgraph=True)
    config._compile_all_devices = True  # transformers otherwise compiles on accelerators only
    return {"cache_implementation": "static", "compile_config": config}
