"""POPE (Li et al.): is this object in the image? Asked one at a time, or as one conversation for each photo."""

import random
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path
from typing import Self

import msgspec
import numpy as np

from hf_halluguard.data.coco import Annotations
from hf_halluguard.data.photos import Photo, PhotoSource, find_photos
from hf_halluguard.data.records import FilePath, read_rows
from hf_halluguard.errors import HalluGuardError
from hf_halluguard.evaluation import yes_no
from hf_halluguard.evaluation.benchmark import PLAIN, Benchmark, Item, Replies, Scores, require_unique
from hf_halluguard.evaluation.bootstrap import intervals
from hf_halluguard.evaluation.chair import photo_ids

SPLITS = ("random", "popular", "adversarial")


@dataclass(frozen=True)
class Question:
    split: str
    photo: Photo
    text: str
    truth: bool


class _Row(msgspec.Struct):
    question_id: int | str
    image: str
    text: str
    label: str


class Pope(Benchmark):
    max_new_tokens = yes_no.MAX_NEW_TOKENS

    def __init__(self, questions: Sequence[Question], *, chat: bool = False) -> None:
        if not questions:
            raise HalluGuardError("No POPE question can be asked: the photos have no annotated objects.")
        self.name = "pope-chat" if chat else "pope"
        self.questions = sorted(questions, key=lambda question: question.photo.name)
        self._places: list[tuple[int, int]] = []  # each question's item and turn
        conversations: dict[tuple[Photo, str], tuple[int, list[str]]] = {}
        for question in self.questions:  # the splits share their questions about what is there, asked once
            key = question.photo, question.split if chat else question.text
            item, turns = conversations.setdefault(key, (len(conversations), []))
            if chat or not turns:
                turns.append(question.text)
            self._places.append((item, len(turns) - 1))
        self.items = [
            Item(f"{Path(photo.name).name} {label}", photo, tuple(turns))
            for (photo, label), (_, turns) in conversations.items()
        ]

    @classmethod
    def from_files(
        cls, paths: Iterable[FilePath], images: FilePath, *, chat: bool = False, limit: int | None = None
    ) -> Self:
        """The official question files, each a split."""
        questions = []
        for path in paths:
            rows, split = list(read_rows(path, _Row)), Path(path).stem.removeprefix("coco_pope_")
            require_unique((row.question_id for _, row in rows), f"In {path}, question")
            for place, row in rows:
                if (label := row.label.strip().lower()) not in ("yes", "no"):
                    raise HalluGuardError(f"{place}: the label is {row.label!r}, not yes or no.")
                questions.append(Question(split, Photo.at(Path(images, row.image)), row.text, label == "yes"))
        kept = set(list(dict.fromkeys(question.photo for question in questions))[:limit])
        return cls([question for question in questions if question.photo in kept], chat=chat)

    @classmethod
    def from_annotations(
        cls,
        images: PhotoSource,
        annotations: Annotations,
        *,
        pairs: int = 3,
        splits: Collection[str] = SPLITS,
        chat: bool = False,
        limit: int | None = None,
    ) -> Self:
        photos = find_photos(images)[:limit]
        ids = photo_ids(photos, annotations)
        labels = {photo: annotations.instances[image] for photo, image in zip(photos, ids, strict=True)}
        captioned = {photo: annotations.present(image) for photo, image in zip(photos, ids, strict=True)}
        return cls(build_questions(labels, captioned, annotations.instances.values(), pairs, splits), chat=chat)

    def score(self, replies: Replies) -> Scores:
        counts, splits = self._count(replies), np.array([question.split for question in self.questions])
        by_split = {
            f"{split}_accuracy": yes_no.summary(counts[splits == split])["accuracy"] for split in np.unique(splits)
        }
        return yes_no.summary(counts) | by_split

    def compare(self, replies: Mapping[str, Replies]) -> dict[str, Scores]:
        rows, plain = super().compare(replies), self.count_by_photo(replies[PLAIN])
        for method in rows.keys() - {PLAIN}:
            rows[method] |= intervals(yes_no.measures, self.count_by_photo(replies[method]), plain, ["accuracy"])
        return rows

    def count_by_photo(self, replies: Replies) -> np.ndarray:
        counts = self._count(replies)
        _, photo = np.unique([question.photo.name for question in self.questions], return_inverse=True)
        sums = np.zeros((photo.max() + 1, counts.shape[1]))
        np.add.at(sums, photo, counts)
        return sums

    def _count(self, replies: Replies) -> np.ndarray:
        # As in the official scorer, whatever is not a no is a yes.
        said = [yes_no.read_verdict(replies[item][turn]) is not False for item, turn in self._places]
        return yes_no.count(said, [question.truth for question in self.questions])


def build_questions(
    labels: Mapping[Photo, Set[str]],
    not_absent: Mapping[Photo, Set[str]],
    population: Iterable[Set[str]],
    pairs: int,
    splits: Collection[str],
) -> list[Question]:
    """For each photo and split, up to `pairs` objects that are there and as many that are not."""
    if unknown := set(splits) - set(SPLITS):
        raise HalluGuardError(f"Unknown POPE split {min(unknown)!r}; the known ones are {', '.join(SPLITS)}.")
    frequency: Counter[str] = Counter()
    together: dict[str, Counter[str]] = defaultdict(Counter)
    for objects in population:
        frequency.update(objects)
        for one, other in permutations(objects, 2):
            together[one][other] += 1
    questions = []
    for photo, objects in labels.items():
        chance = random.Random(Path(photo.name).name)
        there = chance.sample(sorted(objects), min(pairs, len(objects)))
        absent = sorted(frequency.keys() - not_absent[photo])
        ranked = {
            "random": chance.sample(absent, len(absent)),
            "popular": sorted(absent, key=lambda name: -frequency[name]),
            "adversarial": sorted(absent, key=lambda name: -sum(together[each][name] for each in objects)),
        }
        for split in splits:
            for pair in zip(there, ranked[split], strict=False):
                questions += [Question(split, photo, _ask(name), name in objects) for name in pair]
    return questions


def _ask(name: str) -> str:
    return f"Is there {'an' if name[0] in 'aeiou' else 'a'} {name} in the image?"
