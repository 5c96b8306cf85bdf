"""HallusionBench (Guan et al.): yes/no questions on original and edited figures."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import Literal

import msgspec

from hf_halluguard.data.photos import Photo
from hf_halluguard.data.records import FilePath, read_rows
from hf_halluguard.evaluation import yes_no
from hf_halluguard.evaluation.benchmark import Benchmark, Item, Replies, Scores, percent, require_unique


class _Row(msgspec.Struct):
    category: str
    subcategory: str
    set_id: str
    figure_id: str
    question_id: str
    visual_input: str
    question: str
    gt_answer: Literal["0", "1"]
    gt_answer_details: str = ""
    sample_note: str = ""
    filename: str | None = None

    def __post_init__(self) -> None:
        self.category = self.category.strip().upper()
        if self.category not in ("VD", "VS"):
            raise ValueError(f"the category is {self.category!r}, not VD or VS")

    @property
    def group(self) -> tuple[str, str, str]:
        return self.category, self.subcategory, self.set_id


class HallusionBench(Benchmark):
    name = "hallusionbench"
    max_new_tokens = 64

    def __init__(self, data: FilePath, images: FilePath, *, limit: int | None = None) -> None:
        rows = [row for _, row in read_rows(data, _Row)]
        kept = set(list(dict.fromkeys(row.group for row in rows))[:limit])  # whole sets, since the scores group by them
        self.rows = [row for row in rows if row.group in kept]
        self.items = [
            Item(
                "/".join((*row.group, row.figure_id, row.question_id)),
                Photo.at(Path(images, row.filename)) if row.filename else None,
                (row.question,),
            )
            for row in self.rows
        ]
        require_unique((item.id for item in self.items), "HallusionBench question")

    def score(self, replies: Replies) -> Scores:
        said = [yes_no.read_verdict(reply) for (reply,) in replies]
        # Not to know is right where the question needs a figure and comes without one.
        right = [
            verdict is (row.gt_answer == "1") or (verdict is None and _lacks_figure(row))
            for row, verdict in zip(self.rows, said, strict=True)
        ]
        pairs = list(zip(self.rows, right, strict=True))
        return {
            "qAcc": _all_right(((*row.group, row.question_id), ok) for row, ok in pairs),
            "fAcc": _all_right(((*row.group, row.figure_id), ok) for row, ok in pairs if not _lacks_figure(row)),
            "aAcc": percent(sum(right), len(right)),
            "yes": percent(said.count(True), len(said)),
        }

    def export(self, replies: Replies) -> object:
        pairs = zip(self.rows, replies, strict=True)
        return [msgspec.structs.asdict(row) | {"model_prediction": reply} for row, (reply,) in pairs]


def _lacks_figure(row: _Row) -> bool:
    return row.category == "VS" and row.figure_id == "0"


def _all_right(verdicts: Iterable[tuple[Hashable, bool]]) -> float:
    groups: dict[Hashable, Sequence[bool]] = defaultdict(tuple)
    for key, right in verdicts:
        groups[key] = (*groups[key], right)
    return percent(sum(map(all, groups.values())), len(groups))
