"""The model is left as found, and one call never affects another."""

import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as tf
from cases import CHOSEN, FULL, calibration_for, guarded, prompt
from families import photo

import hf_halluguard as hg
from hf_halluguard.runtime.products import weights_first


def snapshot(model):
    owners = [*model.modules(), tf.GenerationMixin, tf.AttentionInterface, tf.GenerationConfig]
    functions = [{name: value for name, value in vars(owner).items() if callable(value)} for owner in owners]
    hooks = [(len(module._forward_hooks), len(module._forward_pre_hooks)) for module in model.modules()]
    return functions, hooks, model.config.to_json_string(), model.generation_config.to_json_string()


def test_enable_and_disable(tiny):
    model, inputs, guard = tiny[0], prompt(*tiny), hg.SAVAE(alpha=0.8, heads=CHOSEN)
    model.generate(**inputs, **FULL)  # transformers adds hooks of its own in a first call
    before = snapshot(model)
    hg.enable()
    hg.enable()
    assert torch.equal(
        model.generate(**inputs, **FULL, halluguard=guard).logits[0], guarded(model, inputs, "savae").logits[0]
    )
    hg.disable()
    assert snapshot(model) == before
    with pytest.raises(ValueError, match="halluguard"):
        model.generate(**inputs, **FULL, halluguard=guard)


def test_importing_and_help_load_no_torch():
    script = "import sys, hf_halluguard.cli, hf_halluguard.evaluation.chair; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("passes", range(5))
def test_an_interrupted_call_leaves_nothing_behind(tiny, tmp_path, error, passes):
    model, inputs = tiny[0], prompt(*tiny)
    plain, before, remaining = model.generate(**inputs, **FULL), snapshot(model), iter(range(passes))

    def fail(*_):
        if next(remaining, None) is None:
            raise error

    with model.get_decoder().layers[2].mlp.register_forward_hook(fail), pytest.raises(error):
        guarded(model, inputs, ["savae", "tlvs", "vista"])
    assert snapshot(model) == before
    assert torch.equal(torch.stack(model.generate(**inputs, **FULL).logits), torch.stack(plain.logits))
    model.save_pretrained(tmp_path)
    assert not any(b"halluguard" in path.read_bytes() for path in tmp_path.iterdir())


def test_threads_get_what_each_gets_alone(tiny):
    model, guards = tiny[0], [False, "savae", "tlvs", "auto", False, "vista"]
    prompts = [prompt(*tiny, photos=[photo(seed)]) for seed in range(len(guards))]
    together = threading.Barrier(len(guards), timeout=60)

    def in_step(_, scores):
        together.wait()
        return scores

    def run(inputs, guard, *processors):
        return torch.stack(guarded(model, inputs, guard, logits_processor=list(processors)).logits)

    with ThreadPoolExecutor(len(guards)) as pool:
        results = list(pool.map(run, prompts, guards, [in_step] * len(guards)))
    for result, alone in zip(results, map(run, prompts, guards, strict=True), strict=True):
        torch.testing.assert_close(result, alone)


def test_a_thousand_calls_hold_no_more_than_ten(tiny):
    model, inputs, calibration = tiny[0], prompt(*tiny), calibration_for(tiny[0])

    def alive_after(calls):
        for _ in range(calls):
            hg.generate(model, **inputs, max_new_tokens=2, halluguard="auto", halluguard_artifacts=calibration)
        gc.collect()
        return len(gc.get_objects())

    assert -alive_after(10) + alive_after(990) < 100


@pytest.mark.parametrize("shape", [(2, 1, 8), (0, 8), (8,)])
def test_reordered_products_are_the_same_and_do_not_outlast_a_step(shape):
    layer, rows, forward = torch.nn.Linear(8, 5), torch.randn(shape), torch.nn.Linear.forward
    with weights_first(2, torch.float32, rows.device), torch.autograd.profiler.profile() as profile:
        reordered = layer(rows)
    assert "aten::linear" not in {event.name for event in profile.function_events}
    assert torch.nn.Linear.forward is forward
    torch.testing.assert_close(reordered, layer(rows))
