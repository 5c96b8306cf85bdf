"""Stop: end a description at a sentence's end, once it is long enough, has little left to say, or no room."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

import msgspec
import torch
from torch import Tensor
from torch.nn.functional import pad

from hf_halluguard.errors import HalluGuardError
from hf_halluguard.methods.base import BLIND, Choice, Context, Index, Method, Processor
from hf_halluguard.methods.request import guarded_rows
from hf_halluguard.methods.tlvs import sensitivity

# Finite, so that the text goes on as it would have where the user's min_new_tokens bans the end.
_LEAD = 30.0
NEVER = 10**9
_COPIES, _LONGEST_UNIT = 4, 8  # of a stutter; three in a row can be meant, as in "ho ho ho"


@dataclass(frozen=True)
class Stop(Method):
    name = "stop"
    defaults = {"descriptions_only": True, "reserve": 0}  # noqa: RUF012

    patience: Annotated[float, msgspec.Meta(ge=0, le=NEVER)] | None = None  # the higher, the longer the text
    descriptions_only: bool | None = None  # False ends any answer, whatever the prompt asks for
    reserve: Index | None = None  # no sentence begins with fewer tokens than these left under max_new_tokens
    length: Index | None = None  # instead of `patience`, which needs a blind pass: no sentence begins after this token

    @property
    def needs_calibration(self) -> bool:
        return True

    def start(self, context: Context) -> Processor:
        if not context.end_token_ids:
            raise HalluGuardError("This method ends the text, and the model has no eos_token_id; pass one to generate.")
        if self.patience is not None and self.length is not None:
            raise HalluGuardError("Stop takes patience or length, not both.")
        settings = self.filled(context.calibration)
        rows = guarded_rows(context, self.name, settings.descriptions_only)  # a story or JSON would be cut short
        if self.patience is None and settings.length is not None:
            return StopProcessor(settings.length, settings.reserve, rows, context)
        return PatientStopProcessor(settings.patience, settings.reserve, rows, context)


class StopProcessor(Processor):
    """Ends the text where a sentence would begin, once `spent` is over the limit."""

    def __init__(self, limit: float, reserve: int, rows: Tensor, context: Context) -> None:
        super().__init__()
        self.limit, self.rows = limit, rows
        self.last_start = (context.max_new_tokens or NEVER) - reserve
        self.breaks = context.tensor("stop.breaks", 3, context.shape.vocab_size)
        self.ends = torch.tensor(context.end_token_ids, device=rows.device)

    def edit_logits(self, logits: Tensor, choice: Choice) -> Tensor:
        logits = self._without_stutter(logits, choice.tokens)
        best, token = logits.max(-1, keepdim=True)
        spent = self.spent(torch.cat([choice.tokens, token], dim=1))
        limit = self.limit if choice.tokens.shape[1] <= self.last_start else 0
        lift = best + _LEAD - logits[:, self.ends].amax(-1, keepdim=True)
        lift = torch.where((self.rows & (spent > limit))[:, None], lift, 0)
        return logits.index_add(1, self.ends, lift.expand(-1, len(self.ends)))

    def spent(self, tokens: Tensor) -> Tensor:
        return sentence_starts(tokens[:, -3:], self.breaks)[:, -1] * (tokens.shape[1] - 1)

    def _without_stutter(self, logits: Tensor, tokens: Tensor) -> Tensor:
        """A text that sticks never reaches a sentence's end. Only words are passed over, since 10000 is no stutter."""
        token = logits.argmax(-1, keepdim=True)
        is_stuck = self.rows & self.breaks[0, token[:, 0]] & stutters(torch.cat([tokens, token], dim=1))
        return logits.scatter_add(1, token, -_LEAD * is_stuck[:, None])


class PatientStopProcessor(StopProcessor):
    companion = BLIND
    traces = ("sensitivity",)

    def read_choice(self, choice: Choice) -> Mapping[str, Tensor]:
        newest = sensitivity(choice.logits, choice.companions[BLIND])
        earlier = self.state.get("sensitivity", newest.new_zeros(len(newest), 0))
        self.state["sensitivity"] = torch.cat([earlier, newest[:, None]], dim=1)
        return {"sensitivity": newest}

    def spent(self, tokens: Tensor) -> Tensor:
        return patience_spent(tokens, self.state["sensitivity"], self.breaks)[:, -1]


def sentence_starts(tokens: Tensor, breaks: Tensor) -> Tensor:
    """[R, T]. `breaks` [3, V] marks what can be a sentence's last word, its stop, and the next's start."""
    opens = torch.zeros_like(tokens, dtype=torch.bool)
    opens[:, 2:] = breaks[0, tokens[:, :-2]] & breaks[1, tokens[:, 1:-1]] & breaks[2, tokens[:, 2:]]
    return opens


def stutters(tokens: Tensor) -> Tensor:
    """[R]: whether the text ends in four copies of the same few tokens."""
    ages = torch.arange(_COPIES * _LONGEST_UNIT, device=tokens.device)
    units = ages[1 : _LONGEST_UNIT + 1, None]
    recent = pad(tokens, (len(ages), 0), value=-1)[:, -len(ages) :].flip(1)
    return ((recent[:, ages % units] == recent[:, None]) | (ages >= _COPIES * units)).all(-1).any(-1)


def patience_spent(tokens: Tensor, sensitivities: Tensor, breaks: Tensor) -> Tensor:
    """[R, T]: where a token opens a sentence, the tokens so far over the root of the last sentence's mean sensitivity.

    0 elsewhere.
    """
    opens = sentence_starts(tokens, breaks)
    places = torch.arange(tokens.shape[1], device=tokens.device)
    starts = (places * opens.roll(1, 1) - 1).clamp(min=0).cummax(1).values  # of the sentence of the token before
    before = sensitivities.cumsum(1) - sensitivities
    mean = (before - before.gather(1, starts)) / (places - starts)
    return torch.where(opens, places * mean.clamp(min=1e-6).rsqrt(), 0)
