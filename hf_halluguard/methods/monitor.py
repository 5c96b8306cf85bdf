"""Monitor: a probability for each word that the image does not support it. No token changes."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.functional import pad

from hf_halluguard.methods.base import Choice, Context, Method, Processor

_FLOOR = 1e-4


@dataclass(frozen=True)
class Monitor(Method):
    name = "monitor"

    @property
    def needs_calibration(self) -> bool:
        return True

    def start(self, context: Context) -> Processor:
        return MonitorProcessor(context)


class MonitorProcessor(Processor):
    """A logistic probe on each head's attention to the image, while a token is chosen and once it has been read."""

    traces = ("choosing", "reading")

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.weight_layers, self.has_image = context.attention_layers, context.image.any(-1)
        self.heads = context.tensor("monitor.heads", 2, len(self.weight_layers) * context.shape.heads)
        self.position, self.bias = context.tensor("monitor.position_and_bias", 2)
        self.content = context.tensor("monitor.content_words", context.shape.vocab_size)
        self.weights: dict[int, Tensor] = {}  # [R, H, 1, K]
        self.images: dict[int, Tensor] = {}  # [R, 1, 1, K]

    def read_weights(self, layer: int, weights: Tensor, image: Tensor) -> None:
        self.weights[layer] = weights if weights.shape[2] == 1 else weights[:, :, -1:].clone()
        self.images[layer] = image

    def read_choice(self, choice: Choice) -> Mapping[str, Tensor]:
        return dict(zip(self.traces, self.heads @ log_odds(self._masses()).T * self.has_image, strict=True))

    def _masses(self) -> Tensor:
        """[R, all heads]. Layers with the same keys share one product, since a GPU's step is bound by its launches."""
        masses = []
        for _, run in groupby(self.weight_layers, lambda layer: (self.images[layer].shape, self.images[layer].device)):
            layers = list(run)
            weights = torch.cat([self.weights.pop(layer) for layer in layers], dim=1)[:, :, 0]
            masses.append((self.images[layers[0]][:, 0] @ weights.mT)[:, 0].to(self.heads.device))
        return torch.cat(masses, dim=1)

    def conclude(self, tokens: Tensor, traces: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        choosing, reading = (traces[name].to(self.heads.device) for name in self.traces)
        tokens = tokens.to(self.heads.device)
        places = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
        # A trace is 0 in a row without an image, and after a sequence's last token.
        read = pad((centred(reading) * (reading != 0))[:, 1:], (0, 1))
        risk = torch.sigmoid(centred(choosing) + read + self.position * places.log1p() + self.bias)
        # A word said again needs no new look at the image, so it keeps the risk that it had at first.
        first = places.new_zeros(len(tokens), len(self.content)).scatter_reduce(
            1, tokens, places, "amin", include_self=False
        )
        return {"risk": risk.gather(1, first.gather(1, tokens)) * self.content[tokens] * (choosing != 0)}


def log_odds(masses: Tensor) -> Tensor:
    return masses.logit(_FLOOR)


def centred(values: Tensor) -> Tensor:
    """Minus the mean so far, along the last dimension. That removes what more tiles or a guard add to every step."""
    return values - values.cumsum(-1) / torch.arange(1, values.shape[-1] + 1, device=values.device)
