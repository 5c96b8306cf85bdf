"""Record one photo's answers word by word, for the explanation page."""

import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor

from hf_halluguard.calibration.sinks import fixation
from hf_halluguard.data.photos import Photo
from hf_halluguard.errors import HalluGuardError
from hf_halluguard.evaluation.benchmark import PLAIN
from hf_halluguard.methods.base import Choice, Context, Method, Processor
from hf_halluguard.methods.monitor import Monitor
from hf_halluguard.methods.savae import lens_tokens
from hf_halluguard.runtime.geometry import token_boxes
from hf_halluguard.runtime.guards import Artifacts, Guard, resolve
from hf_halluguard.runtime.responder import Answer, Chat, Responder
from hf_halluguard.runtime.tokens import decoded_with_ends

_MOST_ATTENDED, _LENS_LAYERS = 5, 6


@dataclass(frozen=True)
class Word:
    before: str  # the space before it
    text: str
    risk: float | None
    strength: float | None
    vasr: float
    all_heads: list[int]  # for each image token, 0 to 99 of the most attended
    chosen_heads: list[int]
    most_attended: list[int]


@dataclass(frozen=True)
class Inspection:
    model: str
    photo: Image.Image
    prompt: str
    texts: dict[str, list[Word]]
    boxes: list[list[float]] | None
    sinks: list[int]
    lens_layers: list[int]
    lens: list[list[str]]  # for each image token and each of those layers


class Watcher(Processor):
    """Keeps the image attention behind every token of a single row."""

    reads_prompt = True

    def watch(self, context: Context) -> Processor:
        self.context, self.weight_layers = context, context.attention_layers
        self.chosen = torch.zeros(context.shape.layers, context.shape.heads)
        self.chosen[tuple(context.tensor("savae.heads", -1, 2).cpu().T)] = 1
        self.steps: list[Tensor] = []  # [(all heads, chosen heads), N]
        self.trajectories: list[Tensor] = []  # [N] for each layer
        return self

    def begin(self, tokens: Tensor, width: int) -> None:
        self.attention = torch.zeros(())

    def read_weights(self, layer: int, weights: Tensor, image: Tensor) -> None:
        on_image = weights[0, :, -1][:, image.flatten() > 0].cpu()
        self.attention = self.attention + torch.stack([on_image.sum(0), self.chosen[layer] @ on_image])

    def read_prompt(self, layer: int, hidden: Tensor, start: int) -> None:
        if not start:
            states = hidden[0, self.context.image[0].to(hidden.device)]
            self.trajectories.append(lens_tokens(states, self.context.lens).cpu())

    def read_choice(self, choice: Choice) -> Mapping[str, Tensor]:
        self.steps.append(self.attention)
        return {}


def inspect(
    responder: Responder, photo: Photo, prompt: str, guards: Mapping[str, Guard], artifacts: Artifacts, new_tokens: int
) -> Inspection:
    watcher = Watcher()

    class Watch(Method):
        name = "watch"
        needs_whole_prompt = True
        start = staticmethod(watcher.watch)

    calibration = resolve(responder.layout, "savae", artifacts)[1]
    assert calibration is not None
    batch, texts = responder.batch([Chat(photo, [prompt])]), {}
    for label, guard in {PLAIN: None, **guards}.items():
        methods = resolve(responder.layout, guard, calibration)[0] if guard else []
        if Monitor.name in calibration.config.settings and not any(isinstance(each, Monitor) for each in methods):
            methods.append(Monitor())
        (answer,) = batch.answer([*methods, Watch()], calibration, max_new_tokens=new_tokens)
        if not watcher.steps:
            raise HalluGuardError("This processor puts no image tokens into the prompt; check its chat template.")
        trajectories = torch.stack(watcher.trajectories, dim=1)
        is_sink = fixation(trajectories, calibration.tensor("savae.sink_vocabulary")) >= calibration.tensor("savae.tau")
        texts[label] = _words(responder, answer, watcher.steps, is_sink)
    layers = torch.linspace(0, trajectories.shape[1] - 1, _LENS_LAYERS).round().long().unique()
    boxes = token_boxes(responder, photo().size)
    return Inspection(
        model=responder.layout.name,
        photo=photo(),
        prompt=prompt,
        texts=texts,
        boxes=None if boxes is None else boxes.double().round(decimals=4).tolist(),
        sinks=is_sink.nonzero()[:, 0].tolist(),
        lens_layers=layers.tolist(),
        lens=[responder.tokenizer.batch_decode(row[:, None]) for row in trajectories[:, layers]],
    )


def _words(responder: Responder, answer: Answer, steps: Sequence[Tensor], is_sink: Tensor) -> list[Word]:
    text, ends = decoded_with_ends(responder.tokenizer, answer.tokens)
    words = []
    for match in re.finditer(r"(\s*)(\S+)", text):
        first, last = bisect_right(ends, match.start(2)), bisect_right(ends, match.end() - 1)
        risk, strength = (
            max(answer.traces[name][first : last + 1]) if name in answer.traces else None
            for name in ("risk", "strength")
        )
        attention = steps[first].clamp(min=1e-12)
        everyone, chosen = (99 * attention / attention.amax(-1, keepdim=True)).round().long().tolist()
        most = attention[0].argsort(descending=True)[:_MOST_ATTENDED].tolist()
        vasr = float(attention[0, is_sink].sum() / attention[0].sum())
        words.append(Word(match[1], match[2], risk, strength, vasr, everyone, chosen, most))
    return words
