"""Passes that read a few tokens after the prompt. They use its keys and values, and leave its cache alone."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from hf_halluguard.runtime.attention import Keys, attend, numerics_of
from hf_halluguard.runtime.forward import Forward, Hooks
from hf_halluguard.runtime.layout import Layout
from hf_halluguard.runtime.prompt import Prompt


class PromptAside:
    """The `Aside` of one call. Methods edit the prompt's last token, so each pass starts by reading that again."""

    def __init__(
        self, layout: Layout, run: Callable[..., Any], prompt: Prompt, positions: Tensor | None, copies: int
    ) -> None:
        self.layout, self.run = layout, run
        self.rows = slice(None, None, copies)  # beams and return sequences share a prompt
        self.last = {name: value[self.rows, -1:] for name, value in prompt.inputs.items()}
        self.visible = prompt.visible[self.rows, :-1]
        self.start = torch.tensor([[prompt.length - 1]]) if positions is None else positions[..., self.rows, -1:]
        self.kept: dict[int, list[Tensor]] = {}  # each layer's keys and values

    def keep(self, layer: int, kernel: Any, module: Any, query: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Stands around the prefill's attention. A static cache ends in empty slots; a sliding one has the newest."""
        self.kept[layer] = [each[self.rows, :, : self.visible.shape[1] + 1][:, :, :-1] for each in args[:2]]
        return kernel(module, query, *args, **kwargs)

    def logits(self, cue: Tensor) -> Tensor:
        forward, inputs = self._pass(cue, cue.new_zeros(len(self.visible), 0))
        return forward.run(self.run, inputs).logits[:, 1:].to(cue.device)

    def states(self, cue: Tensor, words: Tensor, layer: int) -> Tensor:
        forward, inputs = self._pass(cue, words)
        return forward.run_to(layer, self.run, inputs)[:, 1 + len(cue) :].to(cue.device)

    def _pass(self, cue: Tensor, words: Tensor) -> tuple[Forward, dict[str, Any]]:
        tokens = torch.cat([cue.expand(len(words), -1), words], dim=1).to(self.visible.device)
        name = "input_ids" if "input_ids" in self.last else "inputs_embeds"
        added = tokens if name == "input_ids" else self.layout.model.get_input_embeddings()(tokens)
        places = torch.arange(1 + tokens.shape[1], device=tokens.device).clamp(max=1 + len(cue))  # words share theirs
        inputs = {
            name: torch.cat([self.last[name], added], dim=1),
            "attention_mask": torch.ones_like(places).expand(len(tokens), -1),
            "position_ids": self.start.to(places.device) + places,
            "use_cache": False,
        }
        around = partial(self._attend, places, {})
        return Forward(Hooks((), self.layout.shape.layers), Keys(0, None), 0, around=around), inputs

    def _attend(
        self, places: Tensor, masks: dict[Any, Tensor], layer: int, _: Any, module: Any, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, None]:
        key, value = (torch.cat(pair, dim=2) for pair in zip(self.kept[layer], args[1:3], strict=True))
        kind = key.shape[2] - len(places), kwargs.get("sliding_window")
        if kind not in masks:
            masks[kind] = self._mask(places, *kind)
        return attend(args[0], key, value, masks[kind].to(key.device), *numerics_of(module, kwargs))[0], None

    def _mask(self, places: Tensor, kept: int, window: int | None) -> Tensor:
        """[B, 1, T, kept + T]: a token sees itself, and what stands at earlier places."""
        ages = places[:, None] - torch.cat([torch.arange(-kept, 0, device=places.device), places])
        allowed = (ages > 0) & (ages < (window or torch.inf))
        allowed[:, kept:].fill_diagonal_(True)
        visible = pad(self.visible[:, self.visible.shape[1] - kept :], (0, len(places)), value=True)
        return allowed & visible[:, None, None]
