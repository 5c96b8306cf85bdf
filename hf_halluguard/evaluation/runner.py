"""`evaluate`: run a benchmark under plain generation and under each method."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from hf_halluguard.defaults import BATCH_SIZE
from hf_halluguard.evaluation.answering import Answering, texts
from hf_halluguard.evaluation.benchmark import PLAIN, Benchmark, Replies, Scores, require_photos, require_unique
from hf_halluguard.evaluation.chair import Chair
from hf_halluguard.evaluation.risk import score_risk
from hf_halluguard.runtime.guards import Artifacts, Guard, parse
from hf_halluguard.runtime.processes import state
from hf_halluguard.runtime.responder import Responder


@dataclass(frozen=True)
class Report:
    benchmark: str
    setting: str
    rows: dict[str, Scores]  # method -> measure -> value
    replies: Mapping[str, Replies]

    def to_dict(self) -> dict[str, Any]:
        return {"benchmark": self.benchmark, "setting": self.setting, "rows": self.rows}

    def summary(self) -> dict[str, Any]:
        """For an artifact's card: the measures that every row has."""
        rows = {method: {name: round(row[name], 2) for name in self.rows[PLAIN]} for method, row in self.rows.items()}
        return {"setting": self.setting, "rows": rows}


def evaluate(
    model: Any,
    processor: Any,
    benchmark: Benchmark,
    methods: Sequence[Guard] | Mapping[str, Guard] = ("auto",),
    *,
    artifacts: Artifacts = None,
    output: str | os.PathLike[str] | None = None,
    batch_size: int = BATCH_SIZE,
    processor_options: Mapping[str, Any] | None = None,
    cache: str | os.PathLike[str] | None = None,
    **generation: Any,
) -> Report:
    """Compare methods, each one value of the `halluguard` keyword, with plain generation.

    With `output`, answers are written there as they come, and a run with the same settings resumes.
    `cache` keeps the photos' encodings between runs. Other keywords go to `generate`.
    """
    require_photos(benchmark.items)
    if not isinstance(methods, Mapping):
        methods = [methods] if isinstance(methods, str) else methods
        require_unique(map(label_of, methods), "The method")
        methods = {label_of(guard): guard for guard in methods}
    folder = Path(output) if output else None
    responder = Responder(model, processor, processor_options, Path(cache, "features") if cache else None)
    generation = {"max_new_tokens": benchmark.max_new_tokens} | generation
    answering = Answering(responder, batch_size, folder / "journal" if folder else None)
    answers = answering.run(benchmark.items, {PLAIN: None, **methods}, artifacts, benchmark.name, **generation)
    replies = {label: texts(each) for label, each in answers.items()}

    photos = len({item.photo for item in benchmark.items if item.photo})
    options = ", ".join(f"{name}={value}" for name, value in (generation | responder.options).items())
    setting = f"{responder.layout.name}, {photos} photos, {str(model.dtype).removeprefix('torch.')}, {options}"
    report = Report(benchmark.name, setting, benchmark.compare(replies), replies)
    for label, each in answers.items():
        if isinstance(benchmark, Chair) and "confidence" in each[0][0].traces:
            report.rows[label] |= score_risk(benchmark, [answer for (answer,) in each], responder.tokenizer)
    if folder and state().is_main_process:
        files = {f"{benchmark.name}-{label}": benchmark.export(each) for label, each in replies.items()}
        for name, content in (files | {benchmark.name: report.to_dict()}).items():
            path = folder / (re.sub(r"[^\w.+=-]", "_", name) + ".json")
            path.write_bytes(msgspec.json.format(msgspec.json.encode(content)))
    return report


def label_of(guard: Guard) -> str:
    """As the command's --method spells it."""
    labels = []
    for part in parse(guard):
        settings = {} if isinstance(part, str) else part.settings
        shown = (f"{name}={f'{len(value)} given' if name == 'heads' else value}" for name, value in settings.items())
        labels.append(":".join([part if isinstance(part, str) else part.name, *shown]))
    return "+".join(labels)
