"""SAVAE: strengthen the attention to the image of the heads that look at its real content."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Self

import msgspec
import torch
from torch import Tensor

from hf_halluguard.artifacts.calibration import Calibration
from hf_halluguard.artifacts.config import Shape
from hf_halluguard.errors import HalluGuardError
from hf_halluguard.methods.base import Choice, Context, Count, Index, Method, Processor, Share, Strength

PUBLISHED_HEADS, PUBLISHED_HEADS_OF = 450, 1024
# More image tokens already draw more attention, so a calibrated strength falls by this power of their number.
TAPER = 0.25
_LENS_CHUNK = 256

Heads = Annotated[tuple[tuple[Index, Index], ...], msgspec.Meta(min_length=1)]


@dataclass(frozen=True)
class SAVAE(Method):
    """Adds α times the heads' mean absolute score to the chosen heads' scores on image keys (Eq. 8)."""

    name = "savae"
    defaults = {"beta": 0.0}  # noqa: RUF012

    alpha: Strength | None = None
    heads: Heads | None = None  # (layer, head) pairs
    top_k: Count | None = None  # instead of `heads`: this many, by the calibration's NVAR
    beta: Share | None = None  # sink tokens get 1 − β of the bonus

    @property
    def needs_calibration(self) -> bool:
        return self.alpha is None or self.heads is None or bool(self.beta)

    @property
    def uses_calibration(self) -> bool:
        return self.needs_calibration

    @property
    def needs_whole_prompt(self) -> bool:
        return bool(self.beta)

    def start(self, context: Context) -> Processor:
        settings = self.filled(context.calibration if self.needs_calibration else None)
        heads = self._heads(context)
        alpha = settings.alpha if self.alpha is not None else settings.alpha * taper(context, self.name)
        if settings.beta:
            return SinkPenaltyProcessor(alpha, heads, context, settings.beta)
        return SAVAEAttentionProcessor(alpha, heads, context.shape.heads)

    def _heads(self, context: Context) -> Sequence[Sequence[int]]:
        shape = context.shape
        if self.heads and self.top_k:
            raise HalluGuardError("SAVAE takes heads or top_k, not both.")
        heads: Sequence[Sequence[int]]
        if self.top_k:
            heads = top_heads(context.tensor("savae.nvar", shape.layers, shape.heads), self.top_k).tolist()
        else:
            heads = self.heads or context.tensor("savae.heads", -1, 2).tolist()
        for layer, head in heads:
            if not (0 <= layer < shape.layers and 0 <= head < shape.heads):
                raise HalluGuardError(
                    f"Head ({layer}, {head}) is out of range: this model has {shape.layers} layers "
                    f"of {shape.heads} heads, counted from 0."
                )
            if layer not in context.attention_layers:
                raise HalluGuardError(f"Layer {layer} has no attention scores; {list(context.attention_layers)} do.")
        return heads

    def stored_in(self, calibration: Calibration) -> Calibration:
        nvar = calibration.tensor("savae.nvar")
        heads = top_heads(nvar, self.top_k or default_top_k(nvar))
        return calibration.updated({"savae.heads": heads}, settings={self.name: {"alpha": self.alpha}})

    @classmethod
    def published(cls, shape: Shape) -> Self:
        large = shape.layers * shape.heads > PUBLISHED_HEADS_OF  # as LLaVA-1.5-13B is
        return cls(alpha=0.7, top_k=PUBLISHED_HEADS) if large else cls(alpha=0.6)

    @classmethod
    def ladder(cls) -> Sequence[Self]:
        return [cls(alpha=alpha) for alpha in (0.1, 0.2, 0.3, 0.4, 0.6)]

    def variants(self, calibration: Calibration) -> Sequence[Self]:
        usual = default_top_k(calibration.tensor("savae.nvar"))
        return [replace(self, top_k=max(1, int(usual * share))) for share in (0.5, 1.5)]


class HeadBonus(Processor):
    """Eq. 8 with a gain [H] for each layer's heads. `alpha` is one number, or a tensor with one for each row."""

    def __init__(self, gains: Mapping[int, Tensor], alpha: float | Tensor) -> None:
        super().__init__()
        alpha = torch.as_tensor(alpha, dtype=torch.float32).view(-1, 1, 1, 1)
        self.score_layers = set(gains) if alpha.any() else set()
        # [R or 1, H, 1, 1], with the divisor of the mean over heads
        self.gains = {layer: alpha * each.to(alpha.device)[:, None, None] / len(each) for layer, each in gains.items()}

    def edit_scores(self, layer: int, scores: Tensor, image: Tensor) -> Tensor:
        if self.gains[layer].device != scores.device:
            self.gains[layer] = self.gains[layer].to(scores.device)
        return torch.addcmul(scores, self.gains[layer], scores.abs().sum(1, keepdim=True) * image)


class SAVAEAttentionProcessor(HeadBonus):
    """Eq. 8: a gain of 1 for each chosen (layer, head), and 0 for the others."""

    def __init__(self, alpha: float | Tensor, heads: Sequence[Sequence[int]], heads_per_layer: int) -> None:
        chosen = torch.zeros(1 + max(layer for layer, _ in heads), heads_per_layer)
        chosen[tuple(torch.tensor(heads).T)] = 1
        super().__init__({layer: chosen[layer] for layer, _ in heads}, alpha)


class SinkPenaltyProcessor(SAVAEAttentionProcessor):
    """Eq. 8 with a smaller bonus on sinks, which are known only once the prompt has passed every layer."""

    reads_prompt = rehearses = True

    def __init__(self, alpha: float | Tensor, heads: Sequence[Sequence[int]], context: Context, beta: float) -> None:
        super().__init__(alpha, heads, context.shape.heads)
        self.context, self.beta = context, beta
        self.sink_vocabulary, self.tau = context.tensor("savae.sink_vocabulary", -1), context.tensor("savae.tau")
        if self.tau > context.shape.layers:
            raise HalluGuardError("Calibration found no sinks in this model, so beta has nothing to act on.")
        self.fixation = torch.zeros_like(context.image, dtype=torch.long)  # [R, P]

    def read_prompt(self, layer: int, hidden: Tensor, start: int) -> None:
        image = torch.zeros_like(self.context.image)
        window = slice(start, start + hidden.shape[1])
        image[:, window] = self.context.image[:, window]
        tokens = lens_tokens(hidden[image[:, window].to(hidden.device)], self.context.lens)
        self.fixation[image] += torch.isin(tokens.to(image.device), self.sink_vocabulary)

    def rehearse(self, choice: Choice) -> None:
        self.key_weights = 1 - self.beta * (self.fixation >= self.tau)


def taper(context: Context, method: str, power: float = TAPER) -> Tensor:
    """[R]: the share of a calibrated attention strength that is safe with each row's number of image tokens."""
    counts = context.image.sum(-1).clamp(min=1)
    calibrated = context.calibration.config.image_tokens.get(method, counts) if context.calibration else counts
    return (calibrated / counts).clamp(max=1) ** power


def default_top_k(nvar: Tensor) -> int:
    """The paper's share of the heads that have scores. The others have an NVAR of −1."""
    return max(1, round(int((nvar >= 0).sum()) * PUBLISHED_HEADS / PUBLISHED_HEADS_OF))


def top_heads(nvar: Tensor, count: int) -> Tensor:
    """[count, 2] of (layer, head), best first."""
    if count > (available := int((nvar >= 0).sum())):
        raise HalluGuardError(f"top_k={count} is more than this model's {available} heads.")
    best = nvar.flatten().argsort(descending=True, stable=True)[:count]
    return torch.stack([best // nvar.shape[1], best % nvar.shape[1]], dim=1)


def lens_tokens(hidden: Tensor, lens: Callable[[Tensor], Tensor]) -> Tensor:
    """The logit lens, [N, D] -> [N], in chunks because N × V is large."""
    return torch.cat([lens(chunk).argmax(-1) for chunk in hidden.split(_LENS_CHUNK)])
