"""A call's prompt: where its image is, and what is left of it without one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hf_halluguard.errors import HalluGuardError
from hf_halluguard.runtime.layout import Layout

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
PER_TOKEN = ("input_ids", "inputs_embeds", "attention_mask", *TOKEN_TYPES)


@dataclass(frozen=True)
class Prompt:
    inputs: Mapping[str, Tensor]  # those of PER_TOKEN that were given, [B, P, ...], always with the attention mask
    image: Tensor  # [B, P] bool

    @classmethod
    def read(cls, layout: Layout, arguments: Mapping[str, Any], image_mask: Any = None) -> Prompt:
        inputs = {name: arguments[name] for name in PER_TOKEN if arguments.get(name) is not None}
        tokens = inputs.get("inputs_embeds", inputs.get("input_ids"))
        if tokens is None:
            raise HalluGuardError("A guarded call needs input_ids or inputs_embeds; pass the processor's outputs.")
        shape = tokens.shape[:2]
        mask = inputs.setdefault("attention_mask", _unpadded(layout, inputs, shape, tokens.device))
        if mask.shape != shape:
            raise HalluGuardError(
                f"The prompt has shape {tuple(shape)} and its attention_mask {tuple(mask.shape)}; "
                "pass the whole conversation, also where a cache holds its start."
            )
        image = _find_image(layout, inputs) if image_mask is None else torch.as_tensor(image_mask).bool()
        if image.shape != shape:
            raise HalluGuardError(f"The image mask has shape {tuple(image.shape)}, and the prompt {tuple(shape)}.")
        if image.any() and not mask[:, -1].all():
            raise HalluGuardError(
                "The batch is padded on the right, where generation continues; call the processor with "
                "padding_side='left'."
            )
        device = tokens.device if layout.model.device.type == "meta" else layout.model.device
        inputs = {name: value.to(device) for name, value in inputs.items()}
        return cls(inputs, image.to(device) & inputs["attention_mask"].bool())

    @property
    def length(self) -> int:
        return self.image.shape[1]

    @property
    def visible(self) -> Tensor:
        return self.inputs["attention_mask"].bool()

    def repeated(self, times: int) -> Prompt:
        if times == 1:
            return self
        inputs = {name: value.repeat_interleave(times, dim=0) for name, value in self.inputs.items()}
        return Prompt(inputs, self.image.repeat_interleave(times, dim=0))

    def blind(self, marker_ids: Sequence[int]) -> dict[str, Tensor]:
        """Model inputs without the image and the markers that touch it, padded on the left."""
        keep = self.visible & ~self._image_runs(marker_ids)
        counts = keep.sum(-1)
        if not counts.all():
            raise HalluGuardError("This method compares with the prompt without its image, and that is empty.")
        order = keep.int().argsort(dim=-1, stable=True)[:, -int(counts.max()) :]
        rows = torch.arange(len(keep), device=keep.device)[:, None]
        mask = keep[rows, order]
        order = torch.where(mask, order, order[:, -1:])  # the padding must not be an image token
        blind = {name: value[rows, order] for name, value in self.inputs.items()}
        if "inputs_embeds" in blind:
            blind.pop("input_ids", None)
        return blind | {"attention_mask": mask.long(), "position_ids": (mask.cumsum(-1) - 1).clamp(min=0)}

    def _image_runs(self, marker_ids: Sequence[int]) -> Tensor:
        if "input_ids" not in self.inputs:
            return self.image
        framed = self.image | _is_in(self.inputs["input_ids"], marker_ids)
        run = (~framed).cumsum(-1)  # unbroken runs of image tokens and markers share a number
        images_in_run = run.new_zeros(len(run), self.length + 1).scatter_add(1, run, self.image.long())
        return framed & (images_in_run.gather(1, run) > 0)


def _unpadded(layout: Layout, inputs: Mapping[str, Tensor], shape: torch.Size, device: torch.device) -> Tensor:
    """The mask that generate infers when it is given none."""
    config = layout.model.generation_config
    if "inputs_embeds" in inputs or config.pad_token_id is None or config.pad_token_id in layout.end_token_ids:
        return torch.ones(shape, dtype=torch.long, device=device)
    return (inputs["input_ids"] != config.pad_token_id).long()


def _find_image(layout: Layout, inputs: Mapping[str, Tensor]) -> Tensor:
    ids, embeddings = inputs.get("input_ids"), inputs.get("inputs_embeds")
    if embeddings is None:
        assert ids is not None
        layout.require_vision()
        return _is_in(ids, layout.image_token_ids)
    if ids is not None and ids.shape == embeddings.shape[:2]:
        if layout.image_token_ids:
            return _is_in(ids, layout.image_token_ids)
        # InstructBLIP's language model gets the image in place of some tokens' embeddings.
        return (layout.model.get_input_embeddings()(ids).to(embeddings) != embeddings).any(-1)
    raise HalluGuardError(
        "inputs_embeds do not show where the image is; pass halluguard_image_mask of [batch, length]."
    )


def _is_in(ids: Tensor, wanted: Sequence[int]) -> Tensor:
    return torch.isin(ids, ids.new_tensor(wanted))
