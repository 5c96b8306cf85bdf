"""AMBER (Wang et al.): descriptions scored against annotated objects, and yes/no questions."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from hf_halluguard.data.photos import Photo
from hf_halluguard.data.records import FilePath, read_json, read_rows, read_text
from hf_halluguard.data.vocabulary import Vocabulary
from hf_halluguard.defaults import MAX_NEW_TOKENS
from hf_halluguard.errors import HalluGuardError
from hf_halluguard.evaluation import yes_no
from hf_halluguard.evaluation.benchmark import Benchmark, Item, Replies, Scores, percent, require_unique


class _Query(msgspec.Struct):
    id: int
    image: str
    query: str


class _Annotation(msgspec.Struct):
    id: int
    type: str
    truth: list[str] | str
    hallu: list[str] = []

    def __post_init__(self) -> None:
        self.type, self.hallu = _word(self.type), list(map(_word, self.hallu))
        self.truth = _word(self.truth) if isinstance(self.truth, str) else list(map(_word, self.truth))
        if self.type != "generative" and self.truth not in ("yes", "no"):
            raise ValueError(f"the truth is {self.truth!r}, not yes or no")


def _word(text: str) -> str:
    return text.strip(" .").lower()


class _Amber(Benchmark):
    generative: bool

    def __init__(self, data: FilePath, images: FilePath, *, limit: int | None = None) -> None:
        """`data` is the folder with query_all.json, annotations.json, relation.json and safe_words.txt."""
        self.data = Path(data)
        labels = [row for _, row in read_rows(self.data / "annotations.json", _Annotation)]
        queries = [row for _, row in read_rows(self.data / "query_all.json", _Query)]
        require_unique((row.id for row in labels), "AMBER annotation")
        require_unique((row.id for row in queries), "AMBER query")
        by_id = {row.id: row for row in labels}
        if unknown := [query.id for query in queries if query.id not in by_id]:
            raise HalluGuardError(f"AMBER query {unknown[0]} has no annotation.")
        queries = [query for query in queries if (by_id[query.id].type == "generative") == self.generative]
        kept = set(list(dict.fromkeys(query.image for query in queries))[:limit])
        queries = sorted((query for query in queries if query.image in kept), key=lambda query: query.image)
        self.labels = [by_id[query.id] for query in queries]
        self.items = [Item(str(each.id), Photo.at(Path(images, each.image)), (each.query,)) for each in queries]

    def export(self, replies: Replies) -> object:
        return [
            {"id": int(item.id), "response": self._exported(reply)}
            for item, (reply,) in zip(self.items, replies, strict=True)
        ]

    def _exported(self, reply: str) -> str:
        return reply


class AmberGenerative(_Amber):
    name = "amber-generative"
    max_new_tokens = MAX_NEW_TOKENS
    generative = True

    def __init__(self, data: FilePath, images: FilePath, *, limit: int | None = None) -> None:
        super().__init__(data, images, limit=limit)
        self.related: dict[str, list[str]] = read_json(self.data / "relation.json", dict[str, list[str]])
        self.always_safe = set(read_text(self.data / "safe_words.txt").lower().split())
        self.vocabulary = Vocabulary({word: word for key, each in self.related.items() for word in (key, *each)})

    def score(self, replies: Replies) -> Scores:
        named = false = flawed = covered = tempted = 0
        for label, (reply,) in zip(self.labels, replies, strict=True):
            nouns = [mention.category for mention in self.vocabulary.mentions(reply)]
            judged = [noun for noun in nouns if noun not in self.always_safe]
            wrong = [noun for noun in judged if self._match(noun, label.truth) is None]
            named, false, flawed = named + len(nouns), false + len(wrong), flawed + bool(wrong)
            covered += len({self._match(noun, label.truth) for noun in judged} - {None})
            tempted += len({self._match(noun, label.hallu) for noun in wrong} - {None})
        return {
            "chair": percent(false, named),
            "cover": percent(covered, sum(len(label.truth) for label in self.labels)),
            "hal": percent(flawed, len(replies)),
            "cog": percent(tempted, sum(len(label.hallu) for label in self.labels)),
            "words": sum(len(reply.split()) for (reply,) in replies) / len(replies),
        }

    def _match(self, noun: str, objects: Sequence[str]) -> int | None:
        """The one object that a noun counts for. As in the official scorer, related words come first."""
        related = (index for index, name in enumerate(objects) if noun in self.related.get(name, ()))
        return next(related, objects.index(noun) if noun in objects else None)


class AmberDiscriminative(_Amber):
    name = "amber-discriminative"
    max_new_tokens = yes_no.MAX_NEW_TOKENS
    generative = False

    def score(self, replies: Replies) -> Scores:
        """AMBER's positive class is "no"."""
        said = [yes_no.read_verdict(reply) for (reply,) in replies]
        truth = [label.truth == "yes" for label in self.labels]
        counts = yes_no.count([each is False for each in said], [not each for each in truth])
        scores = yes_no.summary(counts) | {
            "accuracy": percent(sum(ours is right for ours, right in zip(said, truth, strict=True)), len(said)),
            "yes": percent(said.count(True), len(said)),
        }
        for group, word in {"existence": "hallucination", "attribute": "attribute", "relation": "relation"}.items():
            scores[f"{group}_f1"] = yes_no.summary(counts[[word in label.type for label in self.labels]])["f1"]
        return scores

    def _exported(self, reply: str) -> str:
        return {True: "Yes", False: "No", None: reply}[yes_no.read_verdict(reply)]
