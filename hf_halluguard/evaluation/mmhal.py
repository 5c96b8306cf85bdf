"""MMHal-Bench (Sun et al.), as far as the filled-in response file that its own judge scores."""

from pathlib import Path, PurePosixPath

import msgspec

from hf_halluguard.data.photos import Photo
from hf_halluguard.data.records import FilePath, read_rows
from hf_halluguard.defaults import MAX_NEW_TOKENS
from hf_halluguard.evaluation.benchmark import Benchmark, Item, Replies, Scores


class _Row(msgspec.Struct):
    question_type: str
    question_topic: str
    image_id: str
    image_src: str
    image_content: list[str]
    question: str
    gt_answer: str


class MMHal(Benchmark):
    name = "mmhal"
    max_new_tokens = MAX_NEW_TOKENS

    def __init__(self, data: FilePath, images: FilePath, *, limit: int | None = None) -> None:
        """`data` is the response template. Each photo is in `images` under the last part of its address."""
        self.rows = [row for _, row in read_rows(data, _Row)][:limit]
        self.items = [
            Item(str(index), Photo.at(Path(images, PurePosixPath(row.image_src).name)), (row.question,))
            for index, row in enumerate(self.rows)
        ]

    def score(self, replies: Replies) -> Scores:
        return {"answers": len(replies), "words": sum(len(reply.split()) for (reply,) in replies) / len(replies)}

    def export(self, replies: Replies) -> object:
        pairs = zip(self.rows, replies, strict=True)
        return [msgspec.structs.asdict(row) | {"model_answer": reply} for row, (reply,) in pairs]
