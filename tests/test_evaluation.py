"""Benchmarks on cases worked out on paper and on their real files, and the runner under them."""

import json

import numpy as np
import pytest
from cases import calibration_for, guarded, prompt
from families import photo

import hf_halluguard as hg
from hf_halluguard.data.coco import Annotations
from hf_halluguard.data.vocabulary import Vocabulary
from hf_halluguard.evaluation import chair, text
from hf_halluguard.evaluation.amber import AmberDiscriminative, AmberGenerative
from hf_halluguard.evaluation.hallusionbench import HallusionBench
from hf_halluguard.evaluation.mmhal import MMHal
from hf_halluguard.evaluation.pope import Pope
from hf_halluguard.evaluation.risk import auroc
from hf_halluguard.evaluation.yes_no import read_verdict
from hf_halluguard.runtime.responder import Batch


def test_chair_on_paper():
    captions, present = ["A dog, a cat, a cat and a bus.", "A man"], [{"dog", "kite"}, {"person"}]
    scores = chair.summary(chair.count(captions, present, Vocabulary.coco()))
    expected = {
        "chair_s": 50,
        "chair_i": 60,
        "invented": 100,
        "recall": 200 / 3,
        "f1": 400 / 7,
        "words": 5.5,
        "finished": 50,
    }
    assert {name: scores[name] for name in expected} == pytest.approx(expected)


def test_fluency_measures():
    assert text.loops("The sky is blue. " * 3)
    assert not text.loops("The sky is blue. " * 2 + "It is. " * 3)
    assert text.repeats("a b c d e a b c d") == pytest.approx(1 / 6)
    assert text.specifics('1. The sign at Grand Central reads "go" and has 12 lamps.') == 3


@pytest.mark.parametrize(("synonyms", "tolerance"), [("chair/synonyms.txt", 0.5), (None, 2)])
@pytest.mark.parametrize(("name", "official"), [("devils", (25.0, 6.71)), ("marine", (8.8, 4.57))])
def test_chair_agrees_with_the_official_scorer(public_data, synonyms, tolerance, name, official):
    truth = json.loads((public_data / "chair/true_objects.json").read_text())
    scored = json.loads((public_data / f"chair/scored/{name}_llava15.json").read_text())
    rows = scored.get("sentences") or scored["results"]
    present = [set(truth[str(row["image_id"])]) for row in rows]
    vocabulary = Vocabulary.coco(synonyms and public_data / synonyms)
    scores = chair.summary(chair.count([row["caption"] for row in rows], present, vocabulary))
    assert (scores["chair_s"], scores["chair_i"]) == pytest.approx(official, abs=tolerance)


def test_auroc_counts_pairs():
    assert auroc(np.array([3, 2]), np.array([1, 2, 4])) == pytest.approx((2 + 1.5) / 6)


def test_saying_less_does_not_beat_the_cut_control(album):
    benchmark = chair.Chair(album[0], Annotations(album[1]))
    rows = benchmark.compare({"plain": [["a dog and a cat near a bus"]] * 5, "terse": [["a dog"]] * 5})
    assert rows["terse"]["recall_change_high"] <= 0
    assert (rows["terse"]["f1_over_cut_low"], rows["terse"]["f1_over_cut_high"]) == (0, 0)


@pytest.mark.parametrize(
    ("reply", "verdict"),
    [("Yes.", True), ("no, none", False), ("There isn't one.", False), ("Snow. No.", None), ("YES, not far", True)],
)
def test_verdicts(reply, verdict):
    assert read_verdict(reply) is verdict


@pytest.mark.parametrize("chat", [False, True])
def test_built_pope_is_balanced_and_true(album, chat):
    annotations = Annotations(album[1])
    pope = Pope.from_annotations(album[0], annotations, chat=chat)
    replies = [
        ["Yes" if question.split()[3] in annotations.present(int(item.id[:2])) else "No" for question in item.questions]
        for item in pope.items
    ]
    assert (pope.score(replies)["accuracy"], pope.score(replies)["yes"]) == (100, 50)
    assert {len(item.questions) for item in pope.items} == {6 if chat else 1}


def test_official_pope(public_data):
    pope = Pope.from_files(sorted(public_data.glob("pope/*.json")), public_data / "pope/images")
    scores = pope.score([["Yes"]] * len(pope.items))
    assert (len(pope.questions), scores["popular_accuracy"], scores["recall"]) == (9000, 50, 100)


def test_amber(public_data):
    generative = AmberGenerative(public_data / "amber", "images")
    true, false = (
        generative.score([[", ".join(getattr(each, kind))] for each in generative.labels])
        for kind in ("truth", "hallu")
    )
    assert len(generative.items) == 1004
    assert true["chair"] < 1 < 80 < true["cover"]
    assert min(false["hal"], false["cog"]) > 70
    questions = AmberDiscriminative(public_data / "amber", "images")
    assert questions.score([[each.truth] for each in questions.labels])["accuracy"] == 100
    assert questions.score([["No"]] * len(questions.items))["recall"] == 100


def test_amber_labels_count_in_any_case_and_a_strange_one_is_named(tmp_path):
    (tmp_path / "query_all.json").write_text('[{"id": 1, "image": "a.jpg", "query": "Is it?"}]')
    (tmp_path / "annotations.json").write_text('[{"id": 1, "type": "Relation", "truth": " Yes."}]')
    assert AmberDiscriminative(tmp_path, "images").score([["Yes"]])["accuracy"] == 100
    (tmp_path / "annotations.json").write_text('[{"id": 1, "type": "relation", "truth": "true"}]')
    with pytest.raises(hg.HalluGuardError, match="row 1: the truth is 'true'"):
        AmberDiscriminative(tmp_path, "images")


def test_hallusionbench_needs_a_whole_group_right(public_data):
    benchmark = HallusionBench(public_data / "hallusionbench/HallusionBench.json", "images")
    replies = [["Yes" if row.gt_answer == "1" else "No"] for row in benchmark.rows]
    assert [benchmark.score(replies)[name] for name in ("qAcc", "fAcc", "aAcc")] == [100] * 3
    replies[-1] = ["Maybe"]
    assert [benchmark.score(replies)[name] for name in ("qAcc", "fAcc", "aAcc")] == pytest.approx(
        [100 - 100 / count for count in (455, 346, 1129)]
    )


def test_mmhal_fills_in_its_template(public_data):
    filled = json.loads((public_data / "mmhal/responses_llava_7b.json").read_text())
    assert (
        MMHal(public_data / "mmhal/response_template.json", "images").export([[row["model_answer"]] for row in filled])
        == filled
    )


@pytest.mark.parametrize("guard", ["savae", "tlvs", "auto", "vcd", "vista"])
def test_batched_answers_are_those_of_generate(tiny, album, guard):
    model, processor = tiny
    benchmark = chair.Chair(album[0], Annotations(album[1]), prompt="describe the image", limit=3)
    report = hg.evaluate(*tiny, benchmark, [guard], artifacts=calibration_for(model), max_new_tokens=6)
    for label, value in {"plain": False, guard: guard}.items():
        alone = [guarded(model, prompt(*tiny, photos=[photo(seed)]), value).sequences[0, -6:] for seed in range(3)]
        assert report.replies[label] == [[text] for text in processor.batch_decode(alone)]


def test_the_monitor_is_scored_on_plain_text(tiny, album):
    benchmark = chair.Chair(album[0], Annotations(album[1]))
    report = hg.evaluate(*tiny, benchmark, "monitor", artifacts=calibration_for(tiny[0]), max_new_tokens=30)
    assert report.replies["monitor"] == report.replies["plain"]
    assert report.rows["monitor"]["risk_auroc"] != report.rows["monitor"]["position_auroc"]


def test_a_killed_run_resumes_and_other_settings_do_not(tiny, album, tmp_path, monkeypatch):
    benchmark, answer, calls = chair.Chair(album[0], Annotations(album[1])), Batch.answer, []
    options = {"artifacts": calibration_for(tiny[0]), "batch_size": 2, "max_new_tokens": 6}
    whole = hg.evaluate(*tiny, benchmark, ["savae"], **options)

    def dying(*arguments, **generation):
        calls.append(arguments)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return answer(*arguments, **generation)

    monkeypatch.setattr(Batch, "answer", dying)
    with pytest.raises(KeyboardInterrupt):
        hg.evaluate(*tiny, benchmark, ["savae"], output=tmp_path, **options)
    with next(tmp_path.glob("journal/*")).open("a") as journal:
        journal.write('\n{"key": "half a li')
    assert hg.evaluate(*tiny, benchmark, ["savae"], output=tmp_path, **options) == whole
    assert len(calls) == 6 + 1
    options["artifacts"] = options["artifacts"].updated(settings={"savae": {"alpha": 0.1}})
    assert hg.evaluate(*tiny, benchmark, ["savae"], output=tmp_path, **options).replies != whole.replies
    assert len(calls) == 7 + 3
