"""Corrected answers for TLVS's refinement: RLHF-V's parquet, or rows of image, question and answer."""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import msgspec

from hf_halluguard.data.photos import Photo
from hf_halluguard.data.records import FilePath, read_rows
from hf_halluguard.errors import HalluGuardError

MOST_CORRECTIONS = 1500  # as many as the paper trains on


@dataclass(frozen=True)
class Correction:
    photo: Photo
    question: str
    answer: str


class _Row(msgspec.Struct):
    image: str
    question: str
    answer: str


class _Embedded(msgspec.Struct):
    content: bytes = msgspec.field(name="bytes")


class _PreferenceRow(msgspec.Struct):
    image: _Embedded
    text: str


class _Preference(msgspec.Struct):
    question: str
    chosen: str


def read_corrections(path: FilePath, images: Path | None = None) -> list[Correction]:
    """A relative image path starts at the file's folder, or else at `images`."""
    corrections = []
    if Path(path).suffix.lower() == ".parquet":
        for place, entry in islice(read_rows(path, _PreferenceRow), MOST_CORRECTIONS):
            try:
                text = msgspec.json.decode(entry.text, type=_Preference)
            except msgspec.DecodeError as error:
                raise HalluGuardError(f"{place}: {error}.") from None
            corrections.append(_checked(place, Photo(place, entry.image.content), text.question, text.chosen))
        return corrections
    for place, row in islice(read_rows(path, _Row), MOST_CORRECTIONS):
        candidates = [folder / row.image.strip() for folder in (Path(path).parent, images) if folder]
        if not (found := next((each for each in candidates if each.is_file()), None)):
            raise HalluGuardError(f"{place}: the image {candidates[0]} is missing.")
        corrections.append(_checked(place, Photo.at(found), row.question, row.answer))
    return corrections


def _checked(place: str, photo: Photo, question: str, answer: str) -> Correction:
    if not question.strip() or not answer.strip():
        raise HalluGuardError(f"{place}: the {'answer' if question.strip() else 'question'} is empty.")
    return Correction(photo, question.strip(), answer.strip())
