"""What the model makes of a prompt without its image."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hf_halluguard.runtime.attention import Keys
from hf_halluguard.runtime.forward import Forward, Hooks, hooked
from hf_halluguard.runtime.layout import Layout
from hf_halluguard.runtime.prompt import Prompt


@torch.no_grad()
def blind_state(layout: Layout, prompt: Prompt, marker_ids: Sequence[int], layer: int) -> Tensor:
    """[B, D]: a layer's output at the blind prompt's last token."""
    hooks, inputs = Hooks((), layout.shape.layers), prompt.blind(marker_ids) | {"use_cache": False}
    with hooked(layout, hooks):
        return Forward(hooks, Keys(0, None), 0).run_to(layer, layout.model, inputs)[:, -1]
