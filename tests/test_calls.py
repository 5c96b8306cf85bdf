"""Every way of calling generate gives the reference's result, or a sentence that says what to do."""

import copy

import numpy as np
import pytest
import torch
import transformers as tf
from accelerate import cpu_offload
from cases import (
    AUTO_PARTS,
    CHOSEN,
    FULL,
    STEPS,
    assert_differs,
    assert_matches,
    calibration_for,
    distribution,
    guarded,
    prompt,
    reference,
)
from families import DEVICE, IMAGE, TEXT, TOWER, VISION, WORDS, build, instructblip, photo
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model

import hf_halluguard as hg
from hf_halluguard import HalluGuardError
from hf_halluguard.runtime.compat import CACHE
from hf_halluguard.runtime.loading import load
from hf_halluguard.runtime.responder import Responder

BOTH = ["savae", "tlvs"]
both_kinds = pytest.mark.parametrize("guard", [BOTH, AUTO_PARTS], ids=str)  # with a blind pass, and with an aside


def assert_same(output, expected, row=0, atol=2e-4):
    torch.testing.assert_close(distribution(output, row), distribution(expected), atol=atol, rtol=1e-3)


def message(role, *parts):
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part} for part in parts
    ]
    return {"role": role, "content": content}


@pytest.mark.parametrize(
    "options",
    [
        {"use_cache": False},
        {"do_sample": True, "top_k": 1},
        {"output_hidden_states": True},
        {"cache_implementation": "dynamic"},
    ],
    ids=str,
)
@both_kinds
def test_options_change_nothing(tiny, options, guard):
    inputs = prompt(*tiny)
    assert_matches(guarded(tiny[0], inputs, guard, **options), reference(tiny[0], inputs, *guard))


@pytest.mark.parametrize("size", [5, 21])
@both_kinds
def test_chunked_prefill(tiny, size, guard):
    model, inputs = tiny[0].eval(), prompt(*tiny)
    del inputs["pixel_values"]  # transformers itself cannot chunk a prompt with its pixels
    assert_matches(guarded(model, inputs, guard, prefill_chunk_size=size), reference(model, inputs, *guard))


@pytest.mark.parametrize("attention", ["eager", "sdpa", "flex_attention"])
@both_kinds
def test_attention_kernels(tiny, attention, guard):
    model, inputs = tiny[0], prompt(*tiny)
    expected = reference(model, inputs, *guard)
    model.get_decoder().set_attn_implementation(attention)
    with torch.compiler.set_stance("force_eager"):
        assert_matches(guarded(model, inputs, guard), expected)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("guard", [None, False, hg.SAVAE(alpha=0), hg.TLVS(lambda_max=0)], ids=str)
def test_no_strength_is_plain(tiny, attention, guard):
    model, inputs = tiny[0], prompt(*tiny)
    model.set_attn_implementation(attention)
    assert_same(guarded(model, inputs, guard), model.generate(**inputs, **FULL), atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(tiny, dtype):
    model, processor = tiny
    exact = guarded(model, prompt(model, processor), [*BOTH, "monitor"])
    output = guarded(model.to(dtype), prompt(model, processor), [*BOTH, "monitor"])
    torch.testing.assert_close(distribution(output)[0], distribution(exact)[0], atol=0.06, rtol=0)
    assert all(trace.isfinite().all() for trace in vars(output.halluguard).values())


def test_gate_reads_raw_logits(tiny):
    model, inputs = tiny[0], prompt(*tiny)
    halve = tf.LogitsProcessorList([lambda ids, scores: scores / 2])
    output = guarded(model, inputs, "tlvs", repetition_penalty=1.3, logits_processor=halve, max_new_tokens=12)
    steps = reference(model, inputs, "tlvs").score(output.sequences[0, -12:].tolist())
    torch.testing.assert_close(output.halluguard.strength[0], steps["strength"], atol=5e-4, rtol=1e-3)


def test_sampled_sequences_each_have_their_own_state(tiny):
    model, inputs = tiny[0], prompt(*tiny)
    torch.manual_seed(0)
    output = guarded(model, inputs, BOTH, do_sample=True, num_return_sequences=3)
    assert len(output.sequences.unique(dim=0)) == 3
    for row, tokens in enumerate(output.sequences[:, -STEPS:].tolist()):
        steps = reference(model, inputs, *BOTH).score(tokens)
        torch.testing.assert_close(distribution(output, row), steps["logits"].softmax(-1), atol=2e-4, rtol=1e-3)


def test_risk_follows_beams(tiny):
    model, inputs = tiny[0], prompt(*tiny)
    output = guarded(model, inputs, "monitor", num_beams=3, num_return_sequences=2)
    for row, tokens in enumerate(output.sequences[:, -STEPS:].tolist()):
        torch.testing.assert_close(
            output.halluguard.risk[row], reference(model, inputs, "monitor").risk(tokens), atol=5e-4, rtol=0
        )


def test_verify_beside_a_rehearsal(tiny):
    inputs = prompt(*tiny)
    assert_matches(guarded(tiny[0], inputs, ["tlvs", "verify"]), reference(tiny[0], inputs, "tlvs", "verify"))


def test_streamer(tiny):
    model, processor = tiny
    inputs, streamer = prompt(*tiny), tf.TextIteratorStreamer(processor.tokenizer, skip_prompt=True)
    words = processor.decode(guarded(model, inputs, BOTH).sequences[0, -STEPS:]).split()
    guarded(model, inputs, BOTH, streamer=streamer)
    assert "".join(streamer).split() == words


def test_the_blind_pass_stays_out_of_the_outputs(tiny):
    model, inputs = tiny[0], prompt(*tiny)
    model.set_attn_implementation("eager")
    records = {"output_attentions": True, "output_hidden_states": True}
    output, plain = guarded(model, inputs, BOTH, **records), model.generate(**inputs, **FULL, **records)
    for name in ("attentions", "hidden_states"):
        assert [[each.shape for each in step] for step in output[name]] == [
            [each.shape for each in step] for step in plain[name]
        ]
    image = inputs["input_ids"][0] == IMAGE
    assert output.attentions[0][1][0, 0, -1, image].sum() > plain.attentions[0][1][0, 0, -1, image].sum()
    assert guarded(model, inputs, BOTH)[CACHE].layers[0].keys.shape == plain[CACHE].layers[0].keys.shape


rows = st.tuples(st.lists(st.sampled_from(WORDS[10:]), min_size=1, max_size=9), st.none() | st.integers(0, 9))


@given(st.lists(rows, min_size=2, max_size=4), st.sampled_from([BOTH, AUTO_PARTS, "auto", "pai", "vista", "stop"]))
def test_padded_batch_equals_its_rows_alone(batch, guard):
    model, processor = build("Idefics3")
    texts, photos = (
        [" ".join(words) for words, _ in batch],
        [(seed and photo(seed, (16 + 4 * seed, 24))) or None for _, seed in batch],
    )
    together = guarded(model, prompt(model, processor, texts, photos), guard)
    for row, (text, image) in enumerate(zip(texts, photos, strict=True)):
        inputs = prompt(model, processor, [text], [image])
        assert_same(
            together, guarded(model, inputs, guard) if image else model.generate(**inputs, **FULL), row, atol=1e-3
        )


def test_several_images(tiny):
    inputs = dict(Responder(*tiny).encode([[message("user", photo(0), "and", photo(1), "describe")]]))
    assert_matches(guarded(tiny[0], inputs, BOTH), reference(tiny[0], inputs, *BOTH))


@pytest.mark.parametrize("family", ["Qwen2.5-VL", "LLaVA-OneVision"])
def test_video(family):
    model, processor = build(family)
    video = np.stack([np.asarray(photo(seed)) for seed in range(4)])
    text = "<s> user <start><video><end> describe assistant :"
    inputs = dict(processor(text=[text], videos=[video], return_tensors="pt").to(DEVICE))
    output = guarded(model, inputs, "savae")
    assert_matches(output, reference(model, inputs, "savae"))
    assert_differs(output, model.generate(**inputs, **FULL))


@pytest.mark.parametrize("guard", [BOTH, AUTO_PARTS, "auto"])
def test_chat_passes_its_cache_back_with_a_new_image(tiny, guard):
    model, processor = tiny
    first, second = prompt(*tiny), prompt(model, processor, ["what is there"], [photo(5)])
    earlier = model.generate(**first, **FULL)
    ids = torch.cat([earlier.sequences, second["input_ids"]], dim=1)
    conversation = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    resumed = guarded(model, conversation | {"pixel_values": second["pixel_values"], CACHE: earlier[CACHE]}, guard)
    afresh = guarded(
        model, conversation | {"pixel_values": torch.cat([first["pixel_values"], second["pixel_values"]])}, guard
    )
    assert_same(resumed, afresh)


@both_kinds
def test_embeddings_with_an_image_mask(guard):
    """As MiniGPT-4 and Shikra call their language models."""
    torch.manual_seed(0)
    model = tf.LlamaForCausalLM(tf.LlamaConfig(**TEXT)).eval()
    ids = torch.tensor([[1, 12, IMAGE, IMAGE, IMAGE, 20, 21]])
    embedded = {"inputs_embeds": model.get_input_embeddings()(ids)}
    with pytest.raises(HalluGuardError, match="halluguard_image_mask"):
        guarded(model, embedded, BOTH)
    with pytest.raises(HalluGuardError, match="text-only"):
        guarded(model, {"input_ids": ids}, BOTH)
    output = guarded(model, embedded, guard, halluguard_image_mask=ids == IMAGE, suppress_tokens=[2])
    hg.set_layout(model, image_token_ids=[IMAGE])
    assert_same(output, guarded(model, {"input_ids": ids}, guard, suppress_tokens=[2]))
    assert_differs(output, model.generate(ids, **FULL))


def test_pipeline(tiny):
    model, processor = tiny
    hg.enable()
    options = {"halluguard": "savae", "halluguard_artifacts": calibration_for(model), "max_new_tokens": STEPS}
    pipeline = tf.pipeline("image-text-to-text", model, processor=processor, device=DEVICE)
    (result,) = pipeline([message("user", photo(), "describe the image")], generate_kwargs=options, return_tensors=True)
    assert (
        result["generated_token_ids"][-STEPS:].tolist()
        == guarded(model, prompt(*tiny), "savae").sequences[0, -STEPS:].tolist()
    )


def test_peft_adapter(tiny):
    model, inputs = tiny[0], prompt(*tiny)
    adapted = get_peft_model(model, LoraConfig(target_modules=["o_proj", "q_proj"], init_lora_weights=False)).eval()
    assert_matches(guarded(adapted, inputs, BOTH), reference(copy.deepcopy(adapted).merge_and_unload(), inputs, *BOTH))


@both_kinds
def test_offloaded_weights(tiny, guard):
    model, inputs = tiny[0], prompt(*tiny)
    expected = reference(model, inputs, *guard)
    assert_matches(guarded(cpu_offload(model.cpu(), DEVICE), inputs, guard), expected)


def test_quantised_linear_layers(tiny):
    class Int8Linear(torch.nn.Module):
        def __init__(self, linear):
            super().__init__()
            self.scale = float(linear.weight.detach().abs().max()) / 127
            self.packed = (linear.weight.detach() / self.scale).round().to(torch.int8)

        def forward(self, hidden):
            return hidden @ self.packed.T.to(hidden) * self.scale

    model, inputs = tiny[0], prompt(*tiny)
    calibration_for(model).save_pretrained(hg.artifacts.lookup.user_store() / "unquantised")
    for name, module in list(model.get_decoder().named_modules()):
        if isinstance(module, torch.nn.Linear):
            model.get_decoder().set_submodule(name, Int8Linear(module))
    assert_matches(hg.generate(model, **inputs, **FULL, halluguard=BOTH), reference(model, inputs, *BOTH))


@both_kinds
@pytest.mark.parametrize(("bits", "tolerance"), [(4, 2e-4), (8, 3e-2)])  # 8 bits also round the activations
def test_bitsandbytes(checkpoint, guard, bits, tolerance, monkeypatch):
    # Its AVX-512 kernel takes no layers as narrow as these.
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)
    model, processor = load(str(checkpoint), DEVICE.type, "float32", None, bits)
    assert any(f"Linear{bits}bit" in type(module).__name__ for module in model.get_decoder().modules())
    inputs = prompt(model, processor)
    output = hg.generate(model, **inputs, **FULL, halluguard=guard)
    tokens = output.sequences[0, -STEPS:].tolist()
    on_cpu, _ = load(str(checkpoint), "cpu", "float32", None, bits)  # moving 8-bit layers leaves their state behind
    expected, unguarded = (
        reference(on_cpu, inputs, *names).score(tokens)["logits"].softmax(-1) for names in (guard, ())
    )
    torch.testing.assert_close(distribution(output), expected, atol=tolerance, rtol=0)
    assert (expected - unguarded).abs().max() > 3 * tolerance


def test_default_in_a_saved_generation_config(tiny, tmp_path):
    model, inputs = tiny[0], prompt(*tiny)
    hg.enable()
    model.generation_config._from_model_config = True
    model.generation_config.halluguard = hg.SAVAE(alpha=0.8, heads=CHOSEN).to_dict()
    model.save_pretrained(tmp_path / "model")
    loaded = type(model).from_pretrained(tmp_path / "model")
    assert_matches(loaded.generate(**inputs, **FULL), reference(model, inputs, "savae"))
    assert_differs(loaded.generate(**inputs, **FULL, halluguard=False), loaded.generate(**inputs, **FULL))


@pytest.mark.parametrize("option", ["prompt_lookup_num_tokens", "assistant_model"])
def test_speculation(tiny, option):
    model, inputs = tiny[0], prompt(*tiny, ["the dog the dog the dog"])
    options = {option: 3 if option != "assistant_model" else build(seed=1)[0], "max_new_tokens": 20}
    assert torch.equal(
        guarded(model, inputs, "savae", **options).sequences,
        guarded(model, inputs, "savae", max_new_tokens=20).sequences,
    )
    with pytest.raises(HalluGuardError, match=option):
        guarded(model, inputs, "tlvs", **options)


@pytest.mark.parametrize("guard", ["savae", BOTH, AUTO_PARTS, "auto"], ids=str)
def test_static_cache_compiles_to_one_graph(tiny, guard):
    model, graphs = tiny[0], []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    config = tf.CompileConfig(fullgraph=True, backend=backend, mode=None)
    config._compile_all_devices = True
    for seed in range(3):
        inputs = prompt(*tiny, photos=[photo(seed)])
        assert_same(
            guarded(model, inputs, guard, cache_implementation="static", compile_config=config),
            guarded(model, inputs, guard),
        )
    assert len(graphs) == 1


@pytest.mark.parametrize("guard", [BOTH, [*AUTO_PARTS, hg.Stop(length=50)], ["auto", "stop"], "pai"], ids=str)
def test_a_step_adds_no_host_sync(tiny, guard):
    def syncs_a_step(value):
        counts = []
        for steps in (4, 9):
            with torch.autograd.profiler.profile() as profile:
                guarded(tiny[0], prompt(*tiny), value, max_new_tokens=steps)
            counts.append(sum(event.name in ("aten::item", "aten::nonzero") for event in profile.function_events))
        return counts[1] - counts[0]

    assert syncs_a_step(guard) <= syncs_a_step(False)


@pytest.mark.parametrize(
    ("guard", "options", "cause"),
    [
        ("savage", {}, "savae, tlvs"),
        (True, {}, "takes a method"),
        (["savae", "savae"], {}, "twice"),
        ({"method": "savae", "alfa": 1}, {}, "no setting 'alfa'"),
        ({"method": "savae", "alpha": float("nan")}, {}, "alpha=nan"),
        (hg.SAVAE(heads=[(9, 0)]), {}, r"Head \(9, 0\) is out of range"),
        (hg.TLVS(lambda_min=3, lambda_max=1), {}, "lambda_min"),
        (hg.Stop(patience=9, length=9), {}, "not both"),
        ("savae", {"cache_implementation": "paged"}, "Paged"),
        ("savae", {"guidance_scale": 2.0}, "guidance_scale"),
        (None, {"logits_processor": [hg.TLVSLogitsProcessor()]}, "cannot steer"),
    ],
)
def test_refusals(tiny, guard, options, cause):
    with pytest.raises(HalluGuardError, match=cause):
        guarded(tiny[0], prompt(*tiny), guard, **options)


def test_right_padding_is_refused(tiny):
    model, processor = tiny
    inputs = processor(
        text=["<image> a dog", "<image>"],
        images=[photo(), photo()],
        padding=True,
        padding_side="right",
        return_tensors="pt",
    )
    with pytest.raises(HalluGuardError, match="padding_side='left'"):
        guarded(model, inputs, "savae")


def test_cross_attention_and_encoder_decoder_are_refused_by_name():
    vision = TOWER | VISION | {"attention_heads": 2, "num_global_layers": 1, "intermediate_layers_indices": [0]}
    mllama = tf.MllamaConfig(text_config=TEXT | {"cross_attention_layers": [1]}, vision_config=vision)
    t5 = instructblip({"model_type": "t5", "d_model": 8, "d_ff": 8, "num_layers": 1, "vocab_size": 120})[0]
    for config, name in ((mllama, "Mllama"), (t5, "T5")):
        with torch.device("meta"):
            model = tf.AutoModelForImageTextToText.from_config(config)
        with pytest.raises(HalluGuardError, match=f"{name}.*cross-attention or an encoder"):
            hg.runtime.layout.Layout.of(model)
