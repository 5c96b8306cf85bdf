"""COCO annotation files: which objects each photo shows."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePath

import msgspec

from hf_halluguard.data.records import FilePath, read_json
from hf_halluguard.data.vocabulary import Vocabulary
from hf_halluguard.errors import HalluGuardError


# Only these fields are decoded, which is what makes a 330 MB file quick.
class _Image(msgspec.Struct, gc=False):
    id: int
    file_name: str = ""


class _Category(msgspec.Struct, gc=False):
    id: int
    name: str


class _Annotation(msgspec.Struct, gc=False):
    image_id: int
    category_id: int | None = None
    caption: str | None = None


class _File(msgspec.Struct):
    annotations: list[_Annotation]
    images: list[_Image] = []
    categories: list[_Category] = []


class Annotations:
    """Instance and caption files together. An object is present if either has it."""

    def __init__(self, paths: FilePath | Iterable[FilePath], vocabulary: Vocabulary | None = None) -> None:
        self.vocabulary = vocabulary or Vocabulary.coco()
        self.instances: dict[int, set[str]] = {}
        self.file_names: dict[int, str] = {}
        self._captions: dict[int, list[str]] = defaultdict(list)
        for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
            self._add(path, read_json(path, _File))
        if not self.instances:
            raise HalluGuardError("The annotation files describe no image.")
        self._ids = {PurePath(name).name.lower(): image for image, name in self.file_names.items()}

    def _add(self, path: FilePath, file: _File) -> None:
        # A category that the vocabulary lacks can never be named, and still counts against recall.
        names = {each.id: self.vocabulary.category(each.name) or each.name.lower() for each in file.categories}
        for image in file.images:
            self.instances.setdefault(image.id, set())
            self.file_names[image.id] = image.file_name
        for annotation in file.annotations:
            objects = self.instances.setdefault(annotation.image_id, set())
            if annotation.caption is not None:
                self._captions[annotation.image_id].append(annotation.caption)
            elif annotation.category_id in names:
                objects.add(names[annotation.category_id])
            else:
                raise HalluGuardError(
                    f"{path}: an annotation of image {annotation.image_id} has no caption, and its category "
                    f"{annotation.category_id} is not among the file's categories."
                )

    def present(self, image_id: int) -> frozenset[str]:
        if image_id not in self.instances:
            raise HalluGuardError(f"Image {image_id} is in none of the annotation files.")
        return frozenset(self.instances[image_id] | self.vocabulary.objects(self._captions.get(image_id, ())))

    def image_id(self, file_name: str) -> int | None:
        """By the file's name, or else by the number in a COCO name, which is the same in its 2014 and 2017 forms."""
        path = PurePath(file_name.lower())
        number = re.fullmatch(r"(?:coco_\w+_)?(\d{12})", path.stem)
        return self._ids.get(path.name, int(number[1]) if number and int(number[1]) in self.instances else None)
