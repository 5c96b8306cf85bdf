"""Whether a prompt asks for a description, for the methods that would harm any other answer."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from hf_halluguard.methods.base import Context


class RequestProbe:
    """A logistic probe on the blind prompt's last token. `describes` [R] is true everywhere until it has read that."""

    def __init__(self, context: Context, method: str) -> None:
        self.weights = context.tensor(f"{method}.probe", context.shape.hidden_size + 1)
        self.layer = probed_layer(context.shape.layers)
        self.describes = torch.ones_like(context.image[:, 0])

    def read(self, layer: int, hidden: Tensor) -> None:
        if layer == self.layer:
            self.describes = normalize(hidden.to(self.weights), dim=-1) @ self.weights[:-1] + self.weights[-1] > 0


def probed_layer(layers: int) -> int:
    return layers * 2 // 3
