"""The real lmms-eval finds our model by its entry point, and runs a small local task."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
from cases import guarded, prompt
from families import photo

TASK = """
task: local
dataset_path: json
dataset_kwargs: {{data_files: {{test: {rows}}}}}
test_split: test
output_type: generate_until
doc_to_messages: !function local.messages
doc_to_text: question
doc_to_target: answer
generation_kwargs: {{max_new_tokens: 6}}
metric_list: [{{metric: exact_match, aggregation: mean, higher_is_better: true}}]
"""
MESSAGES = """
def messages(row):
    content = [{"type": "image", "url": row["path"]}, {"type": "text", "text": row["question"]}]
    return [{"role": "user", "content": content}]
"""


@pytest.mark.skipif(not find_spec("lmms_eval"), reason="the lmms-eval extra is not installed")
def test_lmms_eval_gets_the_guarded_text(tiny, checkpoint, album, tmp_path):
    answers = [
        tiny[1].decode(guarded(tiny[0], prompt(*tiny, photos=[photo(seed)]), "tlvs").sequences[0, -6:])
        for seed in range(3)
    ]
    rows = [
        {"path": str(album[0] / f"{seed:02}.png"), "question": "describe the image", "answer": answer}
        for seed, answer in enumerate(answers)
    ]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    (tmp_path / "local.yaml").write_text(TASK.format(rows=tmp_path / "rows.json"))
    (tmp_path / "local.py").write_text(MESSAGES)
    arguments = ["--model", "halluguard", "--model_args", f"pretrained={checkpoint},method=tlvs", "--batch_size", "2"]
    arguments += ["--tasks", "local", "--include_path", tmp_path, "--output_path", tmp_path / "out"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "home")}
    subprocess.run([sys.executable, "-m", "lmms_eval", *arguments], check=True, cwd=tmp_path, env=offline, timeout=400)
    results = json.loads(next((tmp_path / "out").rglob("*results.json")).read_text())["results"]
    assert results["local"]["exact_match,none"] == 1
