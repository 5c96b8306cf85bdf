"""Which part of the photo each image token stands for."""

import math
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from hf_halluguard.runtime.layout import bare_model
from hf_halluguard.runtime.prompt import Prompt
from hf_halluguard.runtime.responder import Responder

_ASPECT_ERROR = math.log(1.35)  # resizing to whole patches bends a photo by less


def token_boxes(responder: Responder, size: tuple[int, int]) -> Tensor | None:
    """[N, 4] of left, top, right and bottom as shares of the photo; None where tokens have no known place."""
    if responder.features.encoder is None:  # a Q-Former's queries each read the whole photo
        return None
    # In a photo whose colours are its coordinates, every crop and tile shows where it came from.
    across, down = np.meshgrid(*(np.linspace(0, 255, length).round() for length in size))
    ruler = Image.fromarray(np.stack([across, down, down], axis=-1).astype(np.uint8))
    inputs: Any = responder.inputs([ruler], [["Hello"]])
    count = int(Prompt.read(responder.layout, inputs).image.sum())
    if hasattr(bare_model(responder.model).config, "image_grid_pinpoints"):
        return _overview_and_rows(responder, count, size)
    if inputs["pixel_values"].ndim >= 4 and inputs["pixel_values"].shape[-1] == inputs["pixel_values"].shape[-2]:
        return _tiles(inputs["pixel_values"].flatten(0, -4).float().cpu(), responder.processor.image_processor, count)
    is_tiled = len(inputs.get("spatial_shapes", ())) > 1
    shape = None if is_tiled else _best_shape(count, size, 0)
    return _grid(*shape) if shape else None


def _tiles(tiles: Tensor, images: Any, count: int) -> Tensor | None:
    side = math.isqrt(count // len(tiles))
    if len(tiles) * side**2 != count:
        return None
    places = tiles[:, :2]  # [tiles, (x, y), height, width]
    if images.do_normalize:
        mean, spread = (torch.tensor(each).expand(3)[:2, None, None] for each in (images.image_mean, images.image_std))
        places = places * spread + mean
    low, high = places.amin((-2, -1)).repeat(1, 2), places.amax((-2, -1)).repeat(1, 2)
    return (low[:, None] + (high - low)[:, None] * _grid(side, side)).flatten(0, 1).clamp(0, 1)


def _overview_and_rows(responder: Responder, count: int, size: tuple[int, int]) -> Tensor | None:
    """LLaVA-NeXT's layout: a square overview, then one grid whose every row ends in a line break."""
    vision = bare_model(responder.model).config.vision_config
    side = vision.image_size // vision.patch_size
    if not (shape := _best_shape(count - side**2, size, 1)):
        return None
    rows = torch.cat([_grid(*shape).view(*shape, 4), torch.zeros(shape[0], 1, 4)], dim=1)
    return torch.cat([_grid(side, side), rows.flatten(0, 1)])


def _best_shape(count: int, size: tuple[int, int], breaks: int) -> tuple[int, int] | None:
    """The rows and columns that hold `count` tokens and have the photo's aspect."""
    shapes = [
        (rows, count // rows - breaks) for rows in range(1, count + 1) if not count % rows and count > rows * breaks
    ]
    errors = {shape: abs(math.log(shape[1] / shape[0] * size[1] / size[0])) for shape in shapes}
    return min(errors, key=errors.__getitem__) if errors and min(errors.values()) < _ASPECT_ERROR else None


def _grid(rows: int, columns: int) -> Tensor:
    top, left = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).T
    return torch.stack([left / columns, top / rows, (left + 1) / columns, (top + 1) / rows], dim=1)
