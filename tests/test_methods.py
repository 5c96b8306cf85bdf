"""What the family matrix does not cover: each method's further settings and its small functions."""

import math

import pytest
import torch
from cases import (
    AUTO_PARTS,
    CHOSEN,
    EVEN,
    FULL,
    GAINS,
    SCALES,
    STEPS,
    VECTORS,
    YES,
    assert_differs,
    assert_matches,
    calibration_for,
    guarded,
    prompt,
    reference,
)
from families import DEVICE, IDS, LAYERS, photo
from hypothesis import given
from hypothesis import strategies as st
from reference import ends_in_four_copies

import hf_halluguard as hg
from hf_halluguard.methods.stop import patience_spent, stutters
from hf_halluguard.methods.tlvs import margin, sensitivity
from hf_halluguard.methods.vcd import add_noise


def test_sink_penalty(tiny):
    model, inputs = tiny[0], prompt(*tiny)
    sinks = {"sink_vocabulary": torch.arange(0, len(IDS), 2), "tau": torch.tensor(2)}
    calibration = calibration_for(model).updated({f"savae.{name}": value for name, value in sinks.items()})
    output = guarded(model, inputs, hg.SAVAE(beta=0.7), halluguard_artifacts=calibration)
    assert_matches(output, reference(model, inputs, "savae", beta=0.7, **sinks))
    assert_differs(output, guarded(model, inputs, "savae"))


def test_top_k_takes_the_highest_nvar(tiny):
    inputs = prompt(*tiny)
    assert_matches(
        guarded(tiny[0], inputs, hg.SAVAE(top_k=2)), reference(tiny[0], inputs, "savae", heads=[(3, 3), (3, 2)])
    )


def test_calibrated_strength_falls_with_more_image_tokens_and_a_given_one_does_not(tiny):
    model, inputs = tiny[0], prompt(*tiny)  # 16 image tokens
    options = {"halluguard_artifacts": calibration_for(model).updated(image_tokens={"savae": 1, "gains": 1, "pai": 1})}
    assert_matches(guarded(model, inputs, "savae", **options), reference(model, inputs, "savae", alpha=0.4))
    assert_matches(
        guarded(model, inputs, "gains", **options), reference(model, inputs, "gains", values=GAINS / 2 / 16**0.1)
    )
    halved = calibration_for(model).config.settings["pai"]["alpha"] / 2
    assert_matches(guarded(model, inputs, "pai", **options), reference(model, inputs, "pai", alpha=halved))
    assert_matches(guarded(model, inputs, hg.SAVAE(alpha=0.8), **options), reference(model, inputs, "savae"))


@pytest.mark.parametrize(
    "guard", [hg.SAVAE(alpha=0.8, heads=CHOSEN), "devils", "pai", "vcd", "vista", "contrast"], ids=str
)
def test_needs_no_calibration(tiny, guard):
    model, inputs = tiny[0], prompt(*tiny)
    assert_differs(hg.generate(model, **inputs, **FULL, halluguard=guard), model.generate(**inputs, **FULL))


@pytest.mark.parametrize(
    ("method", "rule"),
    [
        (hg.TLVS(refined=False), {"vectors": -VECTORS * SCALES}),
        (hg.TLVS(adaptive=False), {"lambda_min": 2.0, "cap": math.inf}),
    ],
)
def test_tlvs_ablations(tiny, method, rule):
    inputs = prompt(*tiny)
    assert_matches(guarded(tiny[0], inputs, method), reference(tiny[0], inputs, "tlvs", **rule))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_infinite_logits_give_no_nan(dtype):
    logits = torch.tensor([[1.0, -math.inf, 6e4], [-math.inf] * 3], dtype=dtype)
    assert sensitivity(logits, logits.flip(1), 0.01).isfinite().all()
    assert not margin(logits).isnan().any()


def test_contrast_among_words_only(tiny):
    inputs = prompt(*tiny)
    output = guarded(tiny[0], inputs, hg.Contrast(words_only=True))
    assert_matches(output, reference(tiny[0], inputs, "contrast", words=EVEN))
    assert not torch.allclose(
        torch.stack(output.logits), torch.stack(guarded(tiny[0], inputs, False).logits), atol=1e-2
    )


def test_noise_is_the_diffusion_schedule():
    kept = math.prod(1 - (1e-5 + 499e-5 / (1 + math.exp(6 - 12 * step / 999))) for step in range(501))
    noised = add_noise(torch.ones(3, 200, 200), 500)
    assert float(noised.mean()) == pytest.approx(math.sqrt(kept), abs=0.01)
    assert float(noised.var()) == pytest.approx(1 - kept, abs=0.01)


@given(st.lists(st.tuples(st.sampled_from("w.O1"), st.floats(0.125, 5, width=32)), min_size=1, max_size=60))
def test_patience_spent_is_the_length_over_the_last_sentence(steps):
    steps = [("w", 1.0), (".", 2.0), ("O", 0.5), *steps, ("w", 3.0), (".", 1.0), ("O", 0.5)]
    text, values = "".join(kind for kind, _ in steps), [value for _, value in steps]
    expected, start = [0] * len(text), 0
    for place in range(2, len(text)):
        if text[place - 2 : place + 1] == "w.O":
            expected[place], start = place / math.sqrt(sum(values[start:place]) / (place - start)), place
    found = patience_spent(
        torch.tensor([["w.O1".index(kind) for kind in text]]), torch.tensor([values]), torch.eye(3, 4).bool()
    )
    assert found[0].tolist() == pytest.approx(expected, rel=1e-3, abs=1e-3)


def test_stop_ends_descriptions_alone_and_yields_to_a_minimum(tiny):
    model, inputs = tiny[0], prompt(*tiny)
    model.generation_config.suppress_tokens.remove(2)
    other_request = calibration_for(model).updated({"stop.probe": -YES})

    def length(guard=hg.Stop(patience=0), **options):  # noqa: B008
        return len(guarded(model, inputs, guard, **options).logits)

    assert length() == 3
    assert length(min_new_tokens=4) == 5
    assert length(halluguard_artifacts=other_request) == 6
    assert length(hg.Stop(patience=0, descriptions_only=False), halluguard_artifacts=other_request) == 3
    assert 3 < length(hg.Stop(patience=1e9, reserve=4)) < 6  # the first sentence ends with 4 tokens left
    assert length(hg.Stop(patience=1e9, reserve=5)) == 3


def test_stop_at_a_length_needs_no_blind_pass(tiny):
    model, inputs = tiny[0], prompt(*tiny)
    model.generation_config.suppress_tokens.remove(2)
    outputs = [guarded(model, inputs, hg.Stop(length=count)) for count in (2, 3)]
    assert [len(output.logits) for output in outputs] == [4, 5]
    assert outputs[0].halluguard.sensitivity is None
    calibrated = {"halluguard_artifacts": calibration_for(model).updated(settings={"stop": {"length": 3}})}
    assert [len(guarded(model, inputs, each, **calibrated).logits) for each in ("stop", hg.Stop(patience=0))] == [5, 3]


@given(st.lists(st.integers(0, 2), max_size=5), st.lists(st.integers(0, 2), min_size=1, max_size=9), st.integers(1, 40))
def test_stutters(start, unit, count):
    tokens = start + (unit * count)[:count]
    assert stutters(torch.tensor([tokens])).item() == ends_in_four_copies(tokens)


def test_stop_breaks_a_stutter_of_words_in_descriptions_alone(tiny):
    model, inputs = tiny[0], prompt(*tiny)
    word = IDS["cat"]
    bonus = 20 * (torch.arange(len(IDS), device=model.device) == word)
    model.get_output_embeddings().register_forward_hook(lambda *call: call[-1] + bonus)

    def says_it(**tensors):
        artifacts = calibration_for(model).updated(tensors)
        output = guarded(model, inputs, hg.Stop(length=50), halluguard_artifacts=artifacts)
        return [bool(step.argmax() == word) for step in output.logits]

    assert says_it() == [True, True, True, False, True, True]
    assert all(says_it(**{"stop.probe": -YES}))
    assert all(says_it(**{"stop.breaks": torch.zeros(3, len(IDS), dtype=torch.bool)}))  # as for a digit


@pytest.mark.parametrize("kind", [hg.Gains, hg.Steer, hg.Verify])
def test_other_requests_are_left_alone(tiny, kind):
    model, inputs = tiny[0], prompt(*tiny)
    options = {"halluguard_artifacts": calibration_for(model).updated({f"{kind.name}.probe": -YES})}
    output, plain = guarded(model, inputs, kind(), **options), model.generate(**inputs, **FULL)
    assert torch.equal(torch.stack(output.logits), torch.stack(plain.logits))
    assert_matches(
        guarded(model, inputs, kind(descriptions_only=False), **options), reference(model, inputs, kind.name)
    )


def test_each_row_of_a_batch_is_probed_for_itself(tiny):
    model, texts = tiny[0], ["describe the image", "what is there"]
    first, second = (reference(model, prompt(*tiny, [text])) for text in texts)
    states = [each.run(each.model, each.blind_inputs([]))[1][2][-1] for each in (first, second)]
    probe = torch.cat([states[0] / states[0].norm() - states[1] / states[1].norm(), torch.zeros(1)])
    calibration = calibration_for(model).updated({f"{name}.probe": probe for name in AUTO_PARTS[:3]})
    output = guarded(model, prompt(*tiny, texts, [photo()] * 2), AUTO_PARTS[:3], halluguard_artifacts=calibration)
    assert_matches(output, reference(model, first.inputs, *AUTO_PARTS[:3]))
    assert_matches(output, second, row=1)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="elsewhere the model's kernel is the faster one")
@pytest.mark.parametrize(("guard", "steps"), [(["monitor"], STEPS - 1), (["steer", "monitor"], 0), (["steer"], 0)])
def test_steering_leaves_the_models_kernel_out_of_each_step(tiny, monkeypatch, guard, steps):
    kernel, widths = torch.nn.functional.scaled_dot_product_attention, []

    def counted(query, *args, **kwargs):
        widths.append(query.shape[2])
        return kernel(query, *args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", counted)
    guarded(tiny[0], prompt(*tiny), guard)
    assert widths.count(1) == steps * LAYERS


def test_flagged_spans_are_places_in_the_text(tiny):
    tokens = torch.tensor([IDS[word] for word in ("user", "a", "dog", ",", "a", "kite", "</s>")])
    text, spans = hg.flag_risky(tiny[1].tokenizer, tokens, torch.tensor([0, 0.2, 0.9, 0, 0.75, 0]))
    assert [(text[span.start : span.end], span.text, span.risk) for span in spans] == [("kite", "kite", 0.75)]
    with pytest.raises(hg.HalluGuardError, match="monitor"):
        hg.flag_risky(tiny[1].tokenizer, tokens, None)
