"""What a method is: frozen settings (`Method`) that start one `Processor` for each call.

Shapes: R rows (batch × beams), H query heads, K keys, D hidden size, V vocabulary, P prompt length, and Q answer
positions in this forward pass. The answer positions are the prompt's last token and all after it.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, ClassVar, Protocol, Self, get_type_hints

import msgspec
import torch
from torch import Tensor

from hf_halluguard.artifacts.calibration import Calibration
from hf_halluguard.artifacts.config import Shape
from hf_halluguard.errors import HalluGuardError

# Bounds also keep out NaN and infinity.
Strength = Annotated[float, msgspec.Meta(ge=0, le=1000)]
Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
Count = Annotated[int, msgspec.Meta(ge=1)]
Index = Annotated[int, msgspec.Meta(ge=0)]
Band = tuple[Index, Index]  # the first and the last layer

_type_hints: Callable[..., dict[str, Any]] = cache(get_type_hints)

BLIND = "blind"
# The pass that runs beside the real one: the prompt without its image, or with its pixels changed by a function.
CompanionKind = str | Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Context:
    """What a method may know about the model and the call."""

    shape: Shape
    attention_layers: Sequence[int]  # hybrids have layers with no attention scores
    dtype: torch.dtype
    image: Tensor  # [R, P], true on image tokens
    lens: Callable[[Tensor], Tensor]  # the output head: [..., D] -> [..., V]
    final_norm: Callable[[Tensor], Tensor]
    blind_state: Callable[[int], Tensor]  # a layer's output [R, D] at the blind prompt's last token
    end_token_ids: Sequence[int]
    calibration: Calibration | None
    max_new_tokens: int | None = None

    def tensor(self, name: str, *shape: int) -> Tensor:
        assert self.calibration is not None, "a method that reads tensors sets needs_calibration"
        return self.calibration.tensor(name, *shape).to(self.image.device)

    def band(self, given: Band | None, published: Band) -> range:
        """The given layers, or else those published for 32 layers, scaled to this depth."""
        first, last = given or (round(layer * (self.shape.layers - 1) / 31) for layer in published)
        if not first <= last < self.shape.layers:
            raise HalluGuardError(f"Layers {first} to {last} are not among this model's {self.shape.layers}.")
        return range(first, last + 1)

    def attention_band(self, given: Band | None, published: Band) -> list[int]:
        band = self.band(given, published)
        if layers := [layer for layer in band if layer in self.attention_layers]:
            return layers
        raise HalluGuardError(f"Layers {band[0]} to {band[-1]} have no attention scores; choose others with layers=.")


@dataclass(frozen=True)
class Choice:
    """The moment before a token is chosen."""

    tokens: Tensor  # [R, generated so far]
    logits: Tensor  # [R, V] float32, before any method or user's processor has edited them
    companions: Mapping[CompanionKind, Tensor]  # [R, V] each


class Aside(Protocol):
    """The unguarded model on each of the B prompts, continued by the tokens `cue` [T]."""

    def logits(self, cue: Tensor) -> Tensor:
        """[B, T, V]."""

    def states(self, cue: Tensor, words: Tensor, layer: int) -> Tensor:
        """[B, N, D]: the layer's output at each of the tokens `words` [B, N], as if it alone followed the cue."""


class Processor:
    """One call's run of a method. Override what the method needs: the runtime skips the rest."""

    score_layers: Collection[int] = ()  # where `edit_scores` runs
    weight_layers: Collection[int] = ()  # where `read_weights` runs
    output_layers: Collection[int] = ()  # where `edit_output` runs
    mlp_layers: Collection[int] = ()  # where `edit_mlp` runs
    companion: CompanionKind | None = None
    reads_prompt = False  # whether `read_prompt` runs
    reads_aside = False  # whether `read_aside` runs
    rehearses = False  # whether the prompt's last token runs twice, the first time only for `rehearse`
    traces: Collection[str] = ()  # the keys that `read_choice` returns
    key_weights: Tensor | None = None  # [R, P]: scales the `image` that `edit_scores` gets

    def __init__(self) -> None:
        self.state: dict[str, Tensor] = {}  # [R, ...] each; the runtime reorders them with the beams

    def begin(self, tokens: Tensor, width: int) -> None:
        """Before each forward pass, with the tokens generated so far and Q. It is never compiled."""

    def edit_scores(self, layer: int, scores: Tensor, image: Tensor) -> Tensor:
        """Scaled scores [R, H, Q, K] before the mask; `image` [R, 1, 1, K] is 1 on image keys and 0 elsewhere."""
        return scores

    def read_weights(self, layer: int, weights: Tensor, image: Tensor) -> None:
        """The same after the mask and the softmax."""

    def edit_output(self, layer: int, hidden: Tensor) -> Tensor:
        """A layer's output [R, Q, D]."""
        return hidden

    def edit_mlp(self, layer: int, hidden: Tensor) -> Tensor:
        """An MLP's output [R, Q, D]."""
        return hidden

    def read_prompt(self, layer: int, hidden: Tensor, start: int) -> None:
        """A layer's output at the prompt's positions from `start` on, before the first token is chosen."""

    def read_companion(self, layer: int, hidden: Tensor) -> None:
        """A layer's output [R, D] at the last token of the companion's prompt."""

    def read_aside(self, aside: Aside) -> None:
        """Ask the model more about the prompt, before the first token is chosen."""

    def rehearse(self, choice: Choice) -> None:
        """A first look at the prompt's last token, so that the first generated token can be guarded too."""

    def read_choice(self, choice: Choice) -> Mapping[str, Tensor]:
        """Update the state, and return a value [R] for each of `traces`."""
        return {}

    def edit_logits(self, logits: Tensor, choice: Choice) -> Tensor:
        """[R, V], as the methods before this one left them."""
        return logits

    def conclude(self, tokens: Tensor, traces: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Its fields of `out.halluguard`, from the returned tokens and their traces, [sequences, new tokens] each."""
        return {name: traces[name] for name in self.traces}

    def reorder(self, parents: Tensor) -> None:
        self.state = {name: value[parents.to(value.device)] for name, value in self.state.items()}

    @property
    def stepwise(self) -> bool:
        """Whether it must see the tokens chosen one at a time."""
        hooks = ("begin", "read_choice", "edit_logits")
        overrides = any(getattr(type(self), hook) is not getattr(Processor, hook) for hook in hooks)
        return self.rehearses or self.companion is not None or overrides


@dataclass(frozen=True)
class Method:
    """A method's settings. A field left at None comes from the calibration, or else from `defaults`."""

    name: ClassVar[str]
    defaults: ClassVar[Mapping[str, Any]] = {}

    def __post_init__(self) -> None:
        hints = _type_hints(type(self), include_extras=True)
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            try:
                plain = msgspec.to_builtins(value, enc_hook=lambda array: array.tolist())
                object.__setattr__(self, field.name, msgspec.convert(plain, hints[field.name]))
            except (msgspec.ValidationError, AttributeError) as error:
                raise HalluGuardError(f"{type(self).__name__} cannot take {field.name}={value!r}: {error}.") from None

    @property
    def needs_calibration(self) -> bool:
        return False

    @property
    def uses_calibration(self) -> bool:
        """Whether it is worth looking for one."""
        return True

    @property
    def needs_whole_prompt(self) -> bool:
        """Whether the image itself must pass through this call, and not only stand in a cache."""
        return False

    def start(self, context: Context) -> Processor:
        raise NotImplementedError

    def filled(self, calibration: Calibration | None) -> Any:
        """A copy in which the fields left out have their values."""
        calibrated = calibration.config.settings.get(self.name, {}) if calibration else {}
        return self.from_settings({**self.defaults, **calibrated, **self.settings})

    @property
    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := settings.keys() - known:
            raise HalluGuardError(f"{cls.name} has no setting {min(unknown)!r}; it has {', '.join(known) or 'none'}.")
        return cls(**settings)

    def to_dict(self) -> dict[str, Any]:
        """The form in which it stands in JSON, as in a saved `GenerationConfig`."""
        return {"method": self.name, **self.settings}

    def stored_in(self, calibration: Calibration) -> Calibration:
        return calibration.updated(settings={self.name: self.settings})

    @classmethod
    def published(cls, shape: Shape) -> Self:
        """With the constants of its paper."""
        return cls()

    @classmethod
    def ladder(cls) -> Sequence[Self]:
        """The strengths that tuning tries, weakest first."""
        return ()

    def variants(self, calibration: Calibration) -> Sequence[Self]:
        """Changes to its other settings, which tuning tries at the best strength."""
        return ()


def log_probabilities(logits: Tensor) -> Tensor:
    """Float32 and finite, so that differences of them are never NaN."""
    return torch.nan_to_num(logits.float(), nan=-1e4, posinf=1e4, neginf=-1e4).log_softmax(-1)
