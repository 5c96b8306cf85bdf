"""CHAIR (Rohrbach et al.): objects that a description names and the photo lacks, and what keeps that figure honest."""

from collections.abc import Mapping, Sequence, Set
from pathlib import PurePath

import msgspec
import numpy as np

from hf_halluguard.data.coco import Annotations
from hf_halluguard.data.photos import Photo, PhotoSource, find_photos
from hf_halluguard.data.records import FilePath, read_rows
from hf_halluguard.data.vocabulary import Vocabulary
from hf_halluguard.defaults import MAX_NEW_TOKENS, PROMPT
from hf_halluguard.errors import HalluGuardError
from hf_halluguard.evaluation import text
from hf_halluguard.evaluation.benchmark import PLAIN, Benchmark, Item, Replies, Scores, require_unique
from hf_halluguard.evaluation.bootstrap import intervals, ratio

_WITH_INTERVALS = ("invented", "recall", "f1", "chair_s", "chair_i")


def count(captions: Sequence[str], present: Sequence[Set[str]], vocabulary: Vocabulary) -> np.ndarray:
    """[captions, C]: what `measures` sums."""
    rows = []
    for caption, truth in zip(captions, present, strict=True):
        named = [mention.category for mention in vocabulary.mentions(caption)]
        false = [category for category in named if category not in truth]
        objects = (bool(false), len(false), len(named), len(set(false)), len(set(named) & truth), len(truth))
        style = (len(caption.split()), text.loops(caption), text.repeats(caption), text.specifics(caption))
        rows.append((1, *objects, *style, text.is_finished(caption)))
    return np.array(rows, dtype=float)


def measures(sums: np.ndarray) -> dict[str, np.ndarray]:
    captions, flawed, false, named, invented, found, present, words, loops, repeats, specifics, finished = sums.T
    return {
        "invented": ratio(invented, captions),
        "recall": ratio(found, present),
        "precision": ratio(found, found + invented),
        "f1": ratio(2 * found, found + invented + present),
        "chair_s": ratio(flawed, captions),
        "chair_i": ratio(false, named),
        "words": words / captions,
        "loops": ratio(loops, captions),
        "repeats": ratio(repeats, captions),
        "specifics": ratio(specifics, captions),
        "finished": ratio(finished, captions),
    }


def summary(counts: np.ndarray) -> Scores:
    return {name: float(value) for name, value in measures(counts.sum(0)).items()}


def photo_ids(photos: Sequence[Photo], annotations: Annotations) -> list[int]:
    ids = [annotations.image_id(PurePath(photo.name).name) for photo in photos]
    if unknown := [photo.name for photo, image in zip(photos, ids, strict=True) if image is None]:
        raise HalluGuardError(
            f"{len(unknown)} of the {len(ids)} photos have no annotation, the first being {unknown[0]}."
        )
    require_unique(ids, "Among the photos, image")
    return [image for image in ids if image is not None]


class Chair(Benchmark):
    name = "chair"
    max_new_tokens = MAX_NEW_TOKENS

    def __init__(
        self, images: PhotoSource, annotations: Annotations, *, prompt: str = PROMPT, limit: int | None = None
    ) -> None:
        photos = find_photos(images)[:limit]
        self.ids, self.vocabulary = photo_ids(photos, annotations), annotations.vocabulary
        self.items = [Item(str(image), photo, (prompt,)) for image, photo in zip(self.ids, photos, strict=True)]
        self.present = [annotations.present(image) for image in self.ids]

    def score(self, replies: Replies) -> Scores:
        return summary(self._count([reply for (reply,) in replies]))

    def compare(self, replies: Mapping[str, Replies]) -> dict[str, Scores]:
        """Each method also gets its intervals against plain generation, and against that cut to its length."""
        plain_captions = [reply for (reply,) in replies[PLAIN]]
        plain, rows = self._count(plain_captions), {}
        for method, each in replies.items():
            ours = self._count([reply for (reply,) in each])
            rows[method] = summary(ours)
            if method != PLAIN:
                control = self._count(_cut_to_mean(plain_captions, rows[method]["words"]))
                rows[method] |= intervals(measures, ours, plain, _WITH_INTERVALS)
                rows[method] |= {
                    f"cut_{name}": summary(control)[name] for name in ("invented", "recall", "f1", "words")
                }
                rows[method] |= intervals(measures, ours, control, ["f1"], "over_cut")
        return rows

    def export(self, replies: Replies) -> object:
        return [{"image_id": image, "caption": reply} for image, (reply,) in zip(self.ids, replies, strict=True)]

    def _count(self, captions: Sequence[str]) -> np.ndarray:
        return count(captions, self.present, self.vocabulary)


def _cut_to_mean(captions: Sequence[str], mean_words: float) -> list[str]:
    """All cut at one length: that which brings their mean nearest to this one."""
    lengths = np.array([len(caption.split()) for caption in captions])
    limit = min(range(lengths.max() + 1), key=lambda limit: abs(np.minimum(lengths, limit).mean() - mean_words))
    return [text.cut(caption, limit) for caption in captions]


class _Caption(msgspec.Struct):
    image_id: int | str
    caption: str


def score_file(path: FilePath, annotations: Annotations) -> Scores:
    """Score anyone's captions. An `image_id` is COCO's number or the photo's file name."""
    captions: dict[int, str] = {}
    for place, row in read_rows(path, _Caption):
        name = str(row.image_id).strip()
        image = int(name) if name.isdecimal() else annotations.image_id(name)
        if image not in annotations.instances:
            raise HalluGuardError(f"{place}: image {name} is in none of the annotation files.")
        if image in captions:
            raise HalluGuardError(f"{place}: image {name} has a caption already.")
        captions[image] = row.caption
    present = [annotations.present(image) for image in captions]
    return summary(count(list(captions.values()), present, annotations.vocabulary)) | {"captions": len(captions)}
