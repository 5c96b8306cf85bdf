"""Photos as people have them."""

import io
import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from hf_halluguard.errors import HalluGuardError

_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".heic", ".heif"}
logger = logging.getLogger("hf_halluguard")

PhotoSource = str | os.PathLike[str] | Iterable[str | os.PathLike[str] | Image.Image]


@dataclass(frozen=True)
class Photo:
    """Calling it opens the photo: upright, and in RGB."""

    name: str
    content: Path | bytes | Image.Image = field(compare=False, repr=False)

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> Photo:
        return cls(str(path), Path(path).expanduser())

    def __call__(self) -> Image.Image:
        if isinstance(self.content, Image.Image):
            return _upright_rgb(self.content)
        try:
            with Image.open(io.BytesIO(self.content) if isinstance(self.content, bytes) else self.content) as image:
                return _upright_rgb(image)
        except Image.UnidentifiedImageError:
            raise HalluGuardError(f"Cannot read the photo {self.name}: it is in no format that Pillow knows.") from None
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            reason = getattr(error, "strerror", None) or error
            raise HalluGuardError(f"Cannot read the photo {self.name}: {reason}.") from None


def find_photos(source: PhotoSource) -> list[Photo]:
    """The photos in a folder and its subfolders, by name, or those listed. Hidden and other files are passed over."""
    if not isinstance(source, str | os.PathLike):
        photos = [
            Photo(f"image {index}", item) if isinstance(item, Image.Image) else Photo.at(item)
            for index, item in enumerate(source)
        ]
    elif not (folder := Path(source).expanduser()).is_dir():
        raise HalluGuardError(f"{source} is not a folder.")
    else:
        photos = [
            Photo.at(path)
            for path in sorted(folder.rglob("*"))
            if path.suffix.lower() in _SUFFIXES
            and not path.is_dir()
            and not any(part.startswith(".") for part in path.relative_to(folder).parts)
        ]
    if not photos:
        raise HalluGuardError(f"There are no photos in {source}.")
    return photos


def readable(photos: Iterable[Photo], limit: int | None = None) -> list[Photo]:
    """The first `limit` that open. Each that does not is named."""
    good: list[Photo] = []
    for photo in photos:
        try:
            photo()
            good.append(photo)
        except HalluGuardError as error:
            logger.warning("%s Going on without it.", error)
        if len(good) == limit:
            break
    if not good:
        raise HalluGuardError("None of the photos can be read.")
    return good


def _upright_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Pillow would clip it to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
