"""What a benchmark is: questions about photos, and a way to score the answers."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from hf_halluguard.data.photos import Photo
from hf_halluguard.errors import HalluGuardError

PLAIN = "plain"
Scores = dict[str, float]
Replies = Sequence[Sequence[str]]  # for each item, the reply to each of its questions


@dataclass(frozen=True)
class Item:
    id: str
    photo: Photo | None
    questions: tuple[str, ...]  # more than one make a conversation


class Benchmark:
    name: str
    max_new_tokens: int
    items: Sequence[Item]

    def score(self, replies: Replies) -> Scores:
        raise NotImplementedError

    def compare(self, replies: Mapping[str, Replies]) -> dict[str, Scores]:
        """A row of scores for each method."""
        return {method: self.score(each) for method, each in replies.items()}

    def export(self, replies: Replies) -> object:
        """The answers as JSON, in the form that the benchmark's own scorer reads."""
        return [{"id": item.id, "answers": list(each)} for item, each in zip(self.items, replies, strict=True)]


def percent(part: float, whole: float) -> float:
    return 100 * part / whole if whole else 0.0


def require_unique(ids: Iterable[Hashable], what: str) -> None:
    if twice := [key for key, count in Counter(ids).items() if count > 1]:
        raise HalluGuardError(f"{what} {twice[0]} occurs more than once.")


def require_photos(items: Iterable[Item]) -> None:
    paths = dict.fromkeys(item.photo.content for item in items if item.photo and isinstance(item.photo.content, Path))
    if missing := [path for path in paths if not path.is_file()]:
        raise HalluGuardError(f"{len(missing)} of the {len(paths)} photos are missing, the first being {missing[0]}.")
