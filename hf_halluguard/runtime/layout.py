"""The parts of a model that methods act on, read from its structure."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from accelerate.utils import align_module_device
from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from hf_halluguard.artifacts.config import Checkpoint, Shape
from hf_halluguard.errors import HalluGuardError

_IMAGE_IDS = ("image_token_id", "video_token_id")
_MARKER_IDS = tuple(
    f"{name}_token_{suffix}"
    for name in ("vision_start", "vision_end", "image_start", "image_end", "boi", "eoi")
    for suffix in ("id", "index")
)
_CROSS_ATTENTION = ("cross_attention_layers", "cross_layer_interval", "add_cross_attention")
_LAYERS_WITHOUT_SCORES = ("linear_attention", "conv", "mamba")

_described: WeakKeyDictionary[nn.Module, dict[str, Any]] = WeakKeyDictionary()


def set_layout(
    model: nn.Module,
    *,
    layers: Sequence[nn.Module] | None = None,
    image_token_ids: Iterable[int] | None = None,
    marker_ids: Iterable[int] | None = None,
) -> None:
    """Describe what cannot be read from a model: its decoder layers, or the tokens that stand for or frame an image."""
    given = {"layers": layers, "image_token_ids": image_token_ids, "marker_ids": marker_ids}
    _described[generating_model(model)] = {name: tuple(value) for name, value in given.items() if value is not None}


def bare_model(model: Any) -> Any:
    """The transformers model inside a PEFT or torch.compile wrapper."""
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), model)


def generating_model(model: Any) -> Any:
    """The model whose decoding loop runs. InstructBLIP hands that to its language model."""
    model = bare_model(model)
    inner = model._modules.get("language_model")
    return inner if isinstance(inner, GenerationMixin) else model


@dataclass(frozen=True)
class Layout:
    model: Any
    layers: Sequence[nn.Module]
    attention_layers: Sequence[int]
    image_token_ids: Sequence[int]
    marker_ids: Sequence[int]
    shape: Shape
    name: str

    @classmethod
    def of(cls, outer: Any) -> Layout:
        model, config = generating_model(outer), bare_model(outer).config
        text, described = model.config.get_text_config(decoder=True), _described.get(model, {})
        if model.config.is_encoder_decoder or any(getattr(text, name, None) for name in _CROSS_ATTENTION):
            raise HalluGuardError(
                f"{type(model).__name__} reads the image through cross-attention or an encoder, "
                "and the methods need a decoder that has the image's tokens in its own prompt."
            )
        layers = described.get("layers") or _decoder_layers(model, text.num_hidden_layers)
        kinds = getattr(text, "layer_types", None) or ["attention"] * len(layers)
        return cls(
            model=model,
            layers=layers,
            attention_layers=[index for index in range(len(layers)) if kinds[index] not in _LAYERS_WITHOUT_SCORES],
            image_token_ids=described.get("image_token_ids", _token_ids(config, _IMAGE_IDS)),
            marker_ids=described.get("marker_ids", _token_ids(config, _MARKER_IDS)),
            shape=Shape(len(layers), text.num_attention_heads, text.hidden_size, text.vocab_size),
            name=str(config.name_or_path),
        )

    @property
    def text_config(self) -> Any:
        return self.model.config.get_text_config(decoder=True)

    @property
    def end_token_ids(self) -> list[int]:
        return id_list(self.model.generation_config.eos_token_id)

    @property
    def prompt_is_causal(self) -> bool:
        """False where the prompt's earlier tokens also attend to its last one, as in PaliGemma."""
        return getattr(self.text_config, "use_bidirectional_attention", None) not in (True, "all")

    @property
    def final_norm(self) -> nn.Module:
        """The first norm that the decoder registers after its layers, or else the last one before them."""
        children = list(self.model.get_decoder().children())
        after = next((i for i, child in enumerate(children) if self.layers[-1] in child.children()), 0)
        ordered = children[after:] + children[:after][::-1]
        return next((child for child in ordered if "Norm" in type(child).__name__), nn.Identity())

    def lens(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.model.get_output_embeddings()(hidden.to(self.model.dtype))

    def mlp(self, index: int) -> nn.Module:
        for child in self.layers[index].children():
            if type(child).__name__.endswith(("MLP", "MoeBlock")):
                return child
        raise HalluGuardError(f"This method edits each layer's MLP, and {type(self.layers[index]).__name__} has none.")

    def checkpoint(self) -> Checkpoint:
        # AWQ folds its scales into the layers' norms, but no quantiser touches these two.
        samples = []
        for module in (self.final_norm, self.model.get_input_embeddings()):
            with align_module_device(module):
                weight = getattr(module, "weight", None)
                if weight is not None:
                    spread = torch.linspace(0, min(len(weight), 1000) - 1, 32).long()
                    samples += weight[spread].reshape(32, -1)[:, 0].float().tolist()
        revision = getattr(self.model.config, "_commit_hash", None)
        return Checkpoint(self.name, revision, self.shape, tuple(samples))

    def require_vision(self) -> None:
        if not self.image_token_ids:
            raise HalluGuardError(
                f"{type(self.model).__name__} is a text-only model, or does not say which tokens are the image; "
                "if it does get one, pass halluguard_image_mask or call hf_halluguard.set_layout."
            )


def id_list(ids: Any) -> list[int]:
    """A generation config gives token ids as None, one, or several."""
    return torch.as_tensor([] if ids is None else ids).flatten().tolist()


def _decoder_layers(model: Any, count: int) -> Sequence[nn.Module]:
    stacks = [child for child in model.get_decoder().children() if isinstance(child, nn.ModuleList)]
    stacks = [stack for stack in stacks if len(stack) == count]
    if len(stacks) != 1:
        raise HalluGuardError(
            f"Cannot find the {count} decoder layers of {type(model).__name__}; "
            "name them with hf_halluguard.set_layout(model, layers=...)."
        )
    return list(stacks[0])


def _token_ids(config: Any, names: Iterable[str]) -> list[int]:
    return [value for name in names if isinstance(value := getattr(config, name, None), int)]
