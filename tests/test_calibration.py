"""Each step of calibration against a slow form of its own, and `calibrate` as a whole."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from cases import FULL, GATE, SCALES, VECTORS, calibration_for, prompt, reference, write_album
from families import IDS, LAYERS, photo
from PIL import Image

import hf_halluguard as hg
from hf_halluguard.calibration import pipeline, token_kinds
from hf_halluguard.calibration.directions import principal_directions
from hf_halluguard.calibration.object_loss import ObjectLoss, expected_repeats
from hf_halluguard.calibration.probes import fit_probe
from hf_halluguard.calibration.refinement import Refinement
from hf_halluguard.calibration.samples import Sample
from hf_halluguard.calibration.sinks import find_valley
from hf_halluguard.calibration.training import train
from hf_halluguard.calibration.tuning import Tuner
from hf_halluguard.calibration.verifier import word_examples
from hf_halluguard.data.coco import Annotations
from hf_halluguard.data.corrections import Correction
from hf_halluguard.data.photos import Photo
from hf_halluguard.data.vocabulary import Vocabulary
from hf_halluguard.evaluation.benchmark import Item
from hf_halluguard.evaluation.pope import Question
from hf_halluguard.runtime.responder import Answer, Responder

QUICK = {"prompt": "describe the image", "max_new_tokens": 12}


def sample(tokenizer, text, present):
    return Sample.of(Item("", None, ("",)), present, [IDS[word] for word in text.split()], tokenizer, Vocabulary.coco())


def test_nvar_and_gate_equal_a_slow_recording(tiny, album):
    model, processor = tiny
    calibration = hg.calibrate(*tiny, album[0], annotations=album[1], preset="paper", tau=LAYERS + 1, **QUICK)
    masses, sensitivities = [], []
    for seed in range(5):
        inputs = prompt(*tiny, photos=[photo(seed)])
        tokens, slow = model.generate(**inputs, max_new_tokens=12)[0, -12:].tolist(), reference(model, inputs)
        sensitivities += slow.score(tokens)["sensitivity"].tolist()
        real = [
            step
            for step, token in enumerate(tokens)
            if processor.decode(token).replace("table", "") in Annotations(album[1]).present(seed)
        ]
        masses += [torch.stack([slow.masses[layer][:, step] for layer in range(LAYERS)]) for step in real]
    nvar, (median, high) = torch.stack(masses).mean(0), np.quantile(sensitivities, [0.5, 0.9])
    torch.testing.assert_close(calibration.tensor("savae.nvar"), nvar, atol=1e-4, rtol=0)
    assert [4 * layer + head for layer, head in calibration.tensor("savae.heads")] == nvar.flatten().topk(
        7
    ).indices.tolist()
    assert calibration.tensor("tlvs.gate").tolist() == pytest.approx([median, (high - median) / 2.25], abs=1e-3)
    assert calibration.config.settings == {
        "savae": {"alpha": 0.6},
        "tlvs": {"lambda_min": 0, "lambda_max": 2.7, "cap": 2},
    }


def test_planted_sinks_are_found(tiny):
    model, planted = tiny[0], [1, 4, 7, 10, 13]
    model.lm_head.weight.data[IDS["?"]] *= 1.5

    def plant(_, __, features):
        features[:, planted] = 300 * model.lm_head.weight[IDS["?"]]

    model.model.multi_modal_projector.register_forward_hook(plant)
    calibration = hg.calibrate(*tiny, [photo(seed) for seed in range(24)], methods="savae", preset="paper", **QUICK)
    assert "?" in calibration.config.calibrated_on["savae"]["sink_vocabulary"]
    assert (calibration.tensor("report.sink_places") == 24).nonzero()[:, 0].tolist() == planted
    assert 0.1 < calibration.tensor("savae.vasr").mean() < 0.9


@pytest.mark.parametrize(
    ("counts", "has_valley"),
    [
        ([900, 400, 90, 20, 10, 15, 60, 300, 700], True),
        ([900, 700, 500, 300, 200, 100, 60, 30, 10], False),
        ([10, 80, 300, 700, 900, 600, 200, 50, 5], False),
        ([900, 100, 150, 250, 300, 300, 280, 250, 20], False),
        ([3, 1, 0, 0, 0, 0, 0, 1, 2], False),
        ([9000, 400, 90, 20, 10, 15, 60, 90, 70], False),
    ],
)
def test_a_valley_is_never_invented(counts, has_valley):
    assert find_valley(np.array(counts)) == (4 if has_valley else None)


def test_directions_are_uncentred_and_signed_like_the_mean():
    differences = torch.randn(2, 40, 8, generator=torch.Generator().manual_seed(0)) + torch.tensor([[[3.0]], [[-3.0]]])
    for rows, found in zip(differences, principal_directions(differences), strict=True):
        expected = rows.mean(0)
        for _ in range(50):
            expected = torch.nn.functional.normalize(rows.T @ rows @ expected, dim=0)
        torch.testing.assert_close(found, expected)


def test_refinement_loss_is_the_papers(tiny):
    model, inputs = tiny[0], prompt(*tiny)
    responder = Responder(*tiny)
    tokens, slow = responder.answer_tokens("describe the image", "a red dog"), reference(model, inputs, "tlvs")
    assert tokens[:3] == [IDS[word] for word in ("a", "red", "dog")]
    plain, smoothed, strengths = reference(model, inputs).score(tokens), GATE["lambda_min"], []
    slow.rules["tlvs"]["temperature"] = 1.0
    for step in [0, *range(len(tokens) - 1)]:
        smoothed, strength = slow.gate(plain["raw"][step], plain["blind"][step], smoothed)
        strengths.append(strength)
    steered = torch.stack(
        [slow.seeing(tokens[:step], strengths[: step + 1])[0] for step in range(len(tokens))]
    ).log_softmax(-1)
    divergence = (steered.exp() * (steered - plain["raw"].log_softmax(-1))).sum(-1).mean()
    expected = -steered[range(len(tokens)), tokens].mean() + 0.05 * divergence + 0.1 * (2 * VECTORS).square().mean()
    refinement = Refinement(responder, calibration_for(model).updated({"tlvs.scales": SCALES}), hg.TLVS(**GATE))
    loss = refinement.correction_loss(VECTORS, Correction(Photo("", photo()), "describe the image", "a red dog"))
    torch.testing.assert_close(loss.detach(), expected, atol=1e-4, rtol=0)


def test_levelling_takes_out_the_tilt_towards_yes(tiny, monkeypatch):
    model, responder = tiny[0], Responder(*tiny)
    monkeypatch.setattr(responder, "answer_tokens", lambda _, word: [IDS["dog" if word == "Yes" else "cat"]])
    question, inputs = Question("", Photo("", photo()), "describe the image", True), prompt(*tiny)
    calibration, method = calibration_for(model), hg.TLVS(**GATE)

    def tilt(vectors):
        options = {"halluguard_artifacts": calibration.updated({"tlvs.vectors": vectors}), **FULL}
        steered, plain = (
            hg.generate(model, **inputs, **options, halluguard=each).logits[0][0] for each in (method, False)
        )
        return float((steered - plain)[IDS["dog"]] - (steered - plain)[IDS["cat"]])

    levelled = Refinement(responder, calibration, method).levelled(VECTORS, [question])
    assert abs(tilt(levelled)) < abs(tilt(VECTORS)) / 4
    assert torch.cosine_similarity(levelled, VECTORS).min() > 0.9


def test_corrections_move_the_vectors_and_not_the_model(tiny, album, tmp_path):
    rows = [
        {"image": f"photos/{seed % 5:02}.png", "question": "what is there", "answer": "a dog"} for seed in range(16)
    ]
    (tmp_path / "fixed.jsonl").write_text("\n".join(map(json.dumps, rows)))
    calibration = hg.calibrate(
        *tiny, album[0], methods="tlvs", preset="paper", corrections=tmp_path / "fixed.jsonl", **QUICK
    )
    vectors = calibration.tensor("tlvs.vectors")
    assert not torch.allclose(vectors, calibration.tensor("tlvs.directions"), atol=1e-4)
    torch.testing.assert_close(vectors.norm(dim=-1), torch.ones(LAYERS))
    assert all(weight.grad is None and weight.requires_grad for weight in tiny[0].parameters())


def test_object_loss_counts_each_object_until_it_is_named(tiny):
    tokenizer, logits = tiny[1].tokenizer, torch.randn(4, len(IDS), generator=torch.Generator().manual_seed(0))
    pieces = [f" {word}" if word in ("dog", "cat") else "" for word in IDS]
    loss, said = ObjectLoss(pieces, Vocabulary.coco()), sample(tokenizer, "a dog runs near", {"dog"})
    cat, dog = logits.softmax(-1)[:, IDS["cat"]].sum(), logits.softmax(-1)[:2, IDS["dog"]].sum()
    torch.testing.assert_close(loss.of_mentions(said, logits), 3 * cat - dog)
    doubled_dog = loss.of_objects(said, logits, torch.tensor([2.0, 1.0]).log())
    torch.testing.assert_close(doubled_dog, 0.45 * cat / (cat + 0.3) - 2 * dog / (2 * dog + 0.3))


def test_a_photos_own_words_fit_it_unless_labels_say_otherwise(tiny):
    tokenizer, categories = tiny[1].tokenizer, {IDS[word]: word for word in ("dog", "cat", "bus")}
    checkable = torch.arange(len(IDS)) > IDS["no"]

    def examples(*present):
        samples = [
            sample(tokenizer, text, each) for text, each in zip(("a red dog", "a blue cat"), present, strict=True)
        ]
        return {
            tokenizer.decode(token): fits for token, fits in word_examples(samples, checkable, categories)[0].items()
        }

    assert examples(None, None) == {"red": True, "dog": True, "blue": False, "cat": False}
    assert examples({"cat"}, {"cat"}) == {"red": True, "dog": False, "blue": False, "cat": True}


def test_expected_repeats():
    logits = torch.randn(7, 5, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(expected_repeats(logits, [1, 2, 3, 1, 2, 4, 0]), logits.softmax(-1)[5, 3])


def test_training_keeps_the_last_good_values(caplog):
    def loss(value, _):
        return -value.sum() if value < 2.5 else value.sum() * torch.nan

    value, findings = train(torch.zeros(1), loss, [[None]] * 40, 1.0, 1, "Test")
    assert (float(value), findings["diverged"]) == (pytest.approx(2), True)
    assert "last good values" in caplog.text


def test_training_that_does_not_help_is_dropped(caplog):
    def loss(value, _):
        return value.sum() * (1 if torch.is_grad_enabled() else -1)

    assert train(torch.zeros(1), loss, [[None]] * 20, 0.1, 2, "Test")[0] == 0
    assert "set aside" in caplog.text


def test_probe_recovers_a_logistic_model():
    generator = torch.Generator().manual_seed(0)
    features = 3 * torch.randn(20000, 2, generator=generator) + 1
    labels = torch.bernoulli((features @ torch.tensor([0.5, -1.0]) + 0.3).sigmoid(), generator=generator)
    assert fit_probe(features, labels, 0.01).tolist() == pytest.approx([0.5, -1.0, 0.3], abs=0.06)


def test_token_kinds():
    pieces = [" dog", " Paris", " the", "1", " St", ".", "\n", " slightly"]
    assert token_kinds.common_words(pieces).tolist() == [1, 0, 1, 0, 0, 0, 0, 1]
    assert token_kinds.content_words(pieces).tolist() == [1, 1, 0, 0, 1, 0, 0, 0]
    assert token_kinds.sentence_breaks(pieces).tolist() == [
        [1, 1, 1, 0, 0, 0, 0, 1],
        [0, 0, 0, 0, 0, 1, 0, 0],
        [0, 1, 0, 0, 1, 0, 1, 0],
    ]


@pytest.mark.parametrize(("photos", "present", "alpha"), [(40, None, 0.3), (8, None, 0.2), (40, {"dog", "cat"}, 0.2)])
def test_tuning_keeps_text_fluent_and_errs_weak(tiny, photos, present, alpha):
    class Scripted(Tuner):
        _pope = None

        def describe(self, methods, *_):
            texts = {0.1: "a dog runs", 0.2: "a dog and a cat", 0.3: "a dog and a bus"}
            return [Answer(texts.get(methods[0].alpha, "a dog and a cat . " * 9), [])] * photos

    samples = [sample(tiny[1].tokenizer, "a dog runs", present)] * photos
    method, findings = Scripted(None, samples, Vocabulary.coco(), 9).tune(hg.SAVAE, calibration_for(tiny[0]))
    assert method == hg.SAVAE(alpha=alpha)
    assert findings["trials"][3]["broke"] == ["repeats", "loops"]


def test_detector_labels_give_the_whole_of_auto(tiny, tmp_path, monkeypatch):
    images, coco = write_album(tmp_path, 64)
    monkeypatch.setattr(pipeline, "detect", lambda *_: [Annotations(coco).present(seed) for seed in range(64)])
    calibration = hg.calibrate(*tiny, images, methods="auto", tuning_photos=32, trials=2, **QUICK)
    sources, inputs = calibration.config.calibrated_on, prompt(*tiny)
    assert sources.keys() == {"savae", "verify", "steer", "monitor", "auto"}
    assert sources["steer"]["labels"].startswith("model-labelled")
    assert sources["steer"]["loss_aside"][1] < sources["steer"]["loss_aside"][0]
    assert 0 < sources["verify"]["fitting_words"] < sources["verify"]["words"]
    assert hg.generate(tiny[0], **inputs, **FULL, halluguard="auto").halluguard.risk.max() > 0


def test_gains_and_steer_are_trained_apart(tiny, tmp_path):
    images, coco = write_album(tmp_path, 40)
    options = {"annotations": coco, "tuning_photos": 4, "trials": 1, **QUICK}
    first, second = (hg.calibrate(*tiny, images, methods=name, **options) for name in ("steer", "gains"))
    assert first.config.settings.keys() == {"steer"}
    assert torch.equal(first.tensor("steer.vectors"), second.tensor("steer.vectors"))
    inputs = prompt(*tiny)
    plain = tiny[0].generate(**inputs, **FULL).logits[0]
    for kind in (hg.Steer, hg.Gains):
        before, after = second.config.calibrated_on[kind.name]["loss_aside"]
        guarded = hg.generate(tiny[0], **inputs, **FULL, halluguard=kind(descriptions_only=False)).logits[0]
        assert after < before
        assert not torch.allclose(guarded, plain, atol=1e-4)


def test_without_labels_verify_learns_from_the_photos_own_words(tiny):
    photos = [photo(seed) for seed in range(40)]
    calibration = hg.calibrate(*tiny, photos, methods="verify", detector=None, **QUICK)
    assert calibration.config.calibrated_on["verify"]["labels"] == "none"
    assert calibration.tensor("verify.weights").isfinite().all()
    with pytest.raises(hg.HalluGuardError, match="not all alike"):
        hg.calibrate(*tiny, [photo(0) for _ in photos], methods="verify", detector=None, **QUICK)


def test_one_method_leaves_the_others_and_a_failure_leaves_everything(tiny, album, caplog):
    (album[0] / "broken.JPG").write_bytes(b"not a photo")
    Image.new("CMYK", (20, 30)).save(album[0] / "print.jpg")
    first = hg.calibrate(*tiny, album[0], methods="tlvs", trials=1, **QUICK)
    assert "broken.JPG" in caplog.text
    assert first.config.calibrated_on["tlvs"]["photos"] == 6
    second = hg.calibrate(*tiny, album[0], methods=["savae", "pai"], trials=1, **QUICK)
    assert second.config.settings.keys() == {"tlvs", "savae", "pai"}
    with pytest.raises(hg.HalluGuardError, match="Cannot calibrate monitor: it needs labelled photos"):
        hg.calibrate(*tiny, album[0], methods=["devils", "monitor"], **QUICK)
    assert hg.artifacts.lookup.find(second.config.base_model).config.settings == second.config.settings


SHARDED = """
import sys, transformers as tf, hf_halluguard as hg
from hf_halluguard.data.coco import Annotations
from hf_halluguard.evaluation.chair import Chair
model, images, coco, output = sys.argv[1:]
loaded = tf.AutoModelForImageTextToText.from_pretrained(model), tf.AutoProcessor.from_pretrained(model)
options = {"max_new_tokens": 8, "batch_size": 3}
hg.calibrate(*loaded, images, annotations=coco, methods=["savae", "tlvs"], tuning_photos=3, trials=1, **options)
hg.evaluate(*loaded, Chair(images, Annotations(coco), limit=7), ["savae", "tlvs"], output=output, **options)
"""


def test_two_processes_give_the_results_of_one(checkpoint, tmp_path, monkeypatch):
    images, coco = write_album(tmp_path, 35)
    (tmp_path / "job.py").write_text(SHARDED)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # two processes would need two GPUs
    results = []
    for count in (1, 2):
        monkeypatch.setenv("HF_HALLUGUARD_HOME", str(home := tmp_path / str(count)))
        launcher = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            f"--nproc-per-node={count}",
        ]
        subprocess.run(
            [*launcher, tmp_path / "job.py", checkpoint, images, coco, home / "out"], check=True, timeout=300
        )
        results.append(
            (hg.Calibration.from_pretrained(next(home.glob("model-*"))), (home / "out/chair.json").read_text())
        )
    torch.testing.assert_close(results[0][0].tensors, results[1][0].tensors, atol=1e-4, rtol=1e-3)
    assert results[0][1] == results[1][1]
    assert len(list((tmp_path / "2/out/journal").glob("*.1.jsonl"))) == 3
