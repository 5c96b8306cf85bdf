"""Every family with every method."""

import pytest
import torch
from cases import (
    AUTO_PARTS,
    CHOSEN,
    FULL,
    STEPS,
    assert_differs,
    assert_matches,
    distribution,
    guarded,
    prompt,
    reference,
)
from families import FAMILIES, HEADS, IDS, REFUSED, build, photo

import hf_halluguard as hg
from hf_halluguard import HalluGuardError
from hf_halluguard.methods import METHODS
from hf_halluguard.runtime.forcing import ForcedAnswer
from hf_halluguard.runtime.responder import Chat, Responder

every_family = pytest.mark.parametrize("family", FAMILIES)


@every_family
@pytest.mark.parametrize("method", METHODS)
def test_equals_the_reference_and_differs_from_plain(family, method):
    model, processor = build(family)
    inputs = prompt(model, processor)
    if (family, method) in REFUSED:
        with pytest.raises(HalluGuardError, match=REFUSED[family, method]):
            guarded(model, inputs, method)
        return
    output = guarded(model, inputs, method)
    assert_matches(output, reference(model, inputs, method))
    plain = model.generate(**inputs, **FULL)
    if method == "monitor":
        assert torch.equal(torch.stack(output.logits), torch.stack(plain.logits))
    else:
        assert_differs(output, plain, slice(None) if method in ("stop", "verify") else 0)


@every_family
def test_auto_is_its_recipe(family):
    model, processor = build(family)
    inputs = prompt(model, processor)
    assert_matches(guarded(model, inputs, "auto"), reference(model, inputs, "gains", "contrast", "monitor"))


@every_family
def test_padded_batch(family):
    model, processor = build(family)
    texts, photos = ["what is there in the photo please", "describe"], [photo(0), photo(1, (16, 32))]
    output = guarded(model, prompt(model, processor, texts, photos), ["savae", "tlvs"])
    for row in range(2):
        alone = prompt(model, processor, [texts[row]], [photos[row]])
        assert_matches(output, reference(model, alone, "savae", "tlvs"), row)


@every_family
def test_beams_carry_their_own_state(family):
    model, processor = build(family)
    inputs = prompt(model, processor)
    output = guarded(model, inputs, ["savae", "tlvs"], num_beams=3, num_return_sequences=3, output_scores=True)
    expected = reference(model, inputs, "savae", "tlvs")
    for row, tokens in enumerate(output.sequences[:, -STEPS:].cpu()):
        steps = expected.score(tokens.tolist())
        score = steps["logits"].log_softmax(-1).gather(1, tokens[:, None]).mean()
        torch.testing.assert_close(output.sequences_scores[row], score, atol=1e-3, rtol=0)
        torch.testing.assert_close(output.halluguard.strength[row], steps["strength"], atol=1e-3, rtol=0)
        torch.testing.assert_close(output.halluguard.sensitivity[row], steps["sensitivity"], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("family", [family for family in FAMILIES if (family, "verify") not in REFUSED])
def test_verify_in_a_padded_batch_with_beams(family):
    model, processor = build(family)
    # Photos of one size: transformers 5.17 itself mixes up InternVL's tiles among beams.
    texts, photos = ["what is there in the photo please", "describe"], [photo(0), photo(1)]
    options = {"num_beams": 2, "output_scores": True}
    output = guarded(model, prompt(model, processor, texts, photos), "verify", **options)
    for row, tokens in enumerate(output.sequences[:, -STEPS:].cpu()):
        alone = prompt(model, processor, [texts[row]], [photos[row]])
        logits = reference(model, alone, "verify").score(tokens.tolist())["logits"]
        score = logits.log_softmax(-1).gather(1, tokens[:, None]).mean()
        torch.testing.assert_close(output.sequences_scores[row], score, atol=1e-3, rtol=0)


@every_family
def test_calibrate_through_the_real_processor(family):
    model, processor = build(family)
    inputs = prompt(model, processor)
    model.generation_config.suppress_tokens += [IDS[mark] for mark in ":.,?"]  # one family would say nothing else
    hg.calibrate(model, processor, [photo(seed) for seed in range(3)], max_new_tokens=6, trials=1)
    plain = model.generate(**inputs, **FULL)
    for name in ("savae", "tlvs", "auto"):
        assert not torch.allclose(
            hg.generate(model, **inputs, **FULL, halluguard=name).logits[0], plain.logits[0], atol=1e-4
        )


@every_family
def test_teacher_forcing_equals_generation(family):
    model, processor = build(family)
    output = guarded(model, prompt(model, processor), "savae")
    forced = ForcedAnswer(
        Responder(model, processor), Chat(photo, ["describe the image"]), output.sequences[0, -STEPS:].tolist()
    )
    logits = forced.logits(hg.SAVAEAttentionProcessor(0.8, CHOSEN, HEADS))
    torch.testing.assert_close(logits.softmax(-1), distribution(output), atol=2e-4, rtol=1e-3)


@every_family
def test_static_cache(family):
    if family == "PaliGemma":
        pytest.skip("transformers itself fails on PaliGemma 2 with a static cache")
    model, processor = build(family)
    inputs = prompt(model, processor)
    output = guarded(model, inputs, ["savae", "tlvs"], cache_implementation="static")
    assert_matches(output, reference(model, inputs, "savae", "tlvs"))
    if (family, "verify") not in REFUSED:
        output = guarded(model, inputs, AUTO_PARTS, cache_implementation="static")
        assert_matches(output, reference(model, inputs, *AUTO_PARTS))
