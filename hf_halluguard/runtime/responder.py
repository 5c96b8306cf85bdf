"""A model and its processor, answering batches of chats under any number of guards."""

import copy
import hashlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

from hf_halluguard.errors import HalluGuardError
from hf_halluguard.methods.base import Context, Method, Processor
from hf_halluguard.runtime.cache import growing_cache
from hf_halluguard.runtime.compat import CACHE
from hf_halluguard.runtime.features import FeatureStore, inputs_device
from hf_halluguard.runtime.guards import Artifacts, Guard, resolve
from hf_halluguard.runtime.keyword import generate
from hf_halluguard.runtime.layout import Layout, bare_model
from hf_halluguard.runtime.prompt import PER_TOKEN, Prompt

GREEDY = {"do_sample": False, "num_beams": 1}
Messages = list[dict[str, Any]]  # as chat templates take them, with opened photos in the image parts


@dataclass(frozen=True)
class Chat:
    photo: Callable[[], Image.Image] | None  # opens it, so that only a batch's photos are in memory
    turns: Sequence[str]  # the user's and the model's in turn, the user's first and last


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: Sequence[int]  # with the end token, if there was one
    traces: dict[str, list[float]] = field(default_factory=dict)  # those of `out.halluguard`, for each token


class Responder:
    def __init__(
        self, model: Any, processor: Any, processor_options: Mapping[str, Any] | None = None, cache: Path | None = None
    ) -> None:
        self.model, self.processor, self.options = model, processor, dict(processor_options or {})
        self.layout = Layout.of(model)
        self.layout.require_vision()
        self.tokenizer = processor.tokenizer
        self.features = FeatureStore(model, cache)

    @cached_property
    def identity(self) -> str:
        """Changes with anything that changes the answers: weights, adapters, their type, image processing."""
        digest = hashlib.sha256(repr((transformers.__version__, sorted(self.options.items()))).encode())
        digest.update(
            f"{self.processor.image_processor.to_json_string()}{self.layout.checkpoint().fingerprint}".encode()
        )
        for name, weight in self.model.named_parameters():
            sample = () if weight.is_meta else weight.data.flatten()[:8].tolist()
            digest.update(f"{name}{weight.dtype}{sample}".encode())
        return digest.hexdigest()

    def inputs(self, photos: Sequence[Image.Image | None], turns: Sequence[Sequence[str]]) -> Any:
        return self.encode([_messages(photo, each) for photo, each in zip(photos, turns, strict=True)])

    def encode(self, chats: Sequence[Messages]) -> Any:
        """The model's inputs, padded on the left."""
        options = {"padding": True, "padding_side": "left", "return_tensors": "pt", **self.options}
        images = [_parts(chat, "image") for chat in chats]
        if self.processor.chat_template:
            texts = self.processor.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
            start = self.tokenizer.bos_token
            options["add_special_tokens"] = not (start and texts[0].startswith(start))
        else:
            texts, images = ["\n".join(_parts(chat, "text")) for chat in chats], [*chain(*images)]
        inputs = self.processor(text=texts, images=images if any(images) else None, **options)
        inputs.pop("labels", None)
        if "qformer_input_ids" in inputs:  # InstructBLIP's Q-Former counts positions from the left, padding included
            encoded = self.processor.qformer_tokenizer(texts, padding=True, padding_side="right", return_tensors="pt")
            inputs.update({f"qformer_{name}": encoded[name] for name in ("input_ids", "attention_mask")})
        return inputs.to(inputs_device(self.model), dtype=bare_model(self.model).dtype)

    def answer_tokens(self, question: str, answer: str) -> list[int]:
        """An answer as the model would generate it, with the chat template's spacing and end token."""
        if not self.processor.chat_template:
            return self.tokenizer.encode(answer, add_special_tokens=False) + self.layout.end_token_ids[:1]
        asked, answered = (
            self.tokenizer.encode(
                self.processor.apply_chat_template(_messages(None, turns), add_generation_prompt=len(turns) == 1),
                add_special_tokens=False,
            )
            for turns in ([question], [question, answer])
        )
        shared = sum(takewhile(bool, map(operator.eq, asked, answered, strict=False)))
        return _through_end(answered[shared:], self.layout.end_token_ids)

    def batch(self, chats: Sequence[Chat]) -> Batch:
        return Batch(self, chats)

    def image_tokens(self, photo: Image.Image) -> int:
        return int(Prompt.read(self.layout, self.inputs([photo], [["Hello"]])).image.sum())

    def marker_ids(self) -> tuple[int, ...]:
        """The tokens that can frame an image: added ones that no text prompt has, and any between its tiles."""
        unlimited = Responder(self.model, self.processor)  # users may generate with more tiles than were calibrated
        inputs = unlimited.inputs([Image.new("RGB", (1200, 900), "grey")], [["Hello"]])
        image = Prompt.read(self.layout, inputs).image[0]
        if not image.any():
            raise HalluGuardError("This processor puts no image tokens into the prompt; check its chat template.")
        ids, places = inputs["input_ids"][0], image.nonzero()
        between = set(ids[int(places[0]) : int(places[-1])].tolist())
        ordinary = {self.tokenizer.bos_token_id, self.tokenizer.eos_token_id, self.tokenizer.pad_token_id}
        if self.processor.chat_template:
            ordinary |= set(self.inputs([None], [["Hello"]])["input_ids"][0].tolist())
        added = {token for token, entry in self.tokenizer.added_tokens_decoder.items() if entry.content.strip()}
        return tuple(sorted(((added - ordinary) | between) - set(self.layout.image_token_ids)))


class _Unedited(Method):
    """Plain generation on the guards' attention kernel, which decodes a batch on a CPU up to three times as fast."""

    name = "plain"
    uses_calibration = False

    def start(self, context: Context) -> Processor:
        processor = Processor()
        processor.score_layers = context.attention_layers
        return processor


class _Confidence:
    """Keeps the top token's probability at each step, which is what a risk score has to beat."""

    def __init__(self) -> None:
        self.steps: list[torch.Tensor] = []

    def __call__(self, _: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self.steps.append(scores.softmax(-1).amax(-1))
        return scores


class Batch:
    """Chats made ready once. All guards share their photos' features and, where they can, the prompt's cache."""

    def __init__(self, responder: Responder, chats: Sequence[Chat]) -> None:
        self.responder = responder
        opened = {photo: photo() for photo in dict.fromkeys(chat.photo for chat in chats) if photo}
        photos = [opened[chat.photo] if chat.photo else None for chat in chats]
        self.inputs = responder.inputs(photos, [chat.turns for chat in chats])
        self._features = [self._encode(photo) for photo in photos if photo and responder.features.encoder]

    def _encode(self, photo: Image.Image) -> dict[str, Any]:
        digest = hashlib.sha256(f"{self.responder.identity}{photo.size}".encode() + photo.tobytes())
        return self.responder.features.get(digest.hexdigest(), partial(self.responder.inputs, [photo], [["Hello"]]))

    @contextmanager
    def encoded(self) -> Iterator[None]:
        with self.responder.features.replaying(self.inputs.get("pixel_values"), self._features):
            yield

    def answer(self, guard: Guard | None, artifacts: Artifacts = None, **generation: Any) -> list[Answer]:
        model, layout, generation = self.responder.model, self.responder.layout, GREEDY | generation
        methods = resolve(layout, guard, artifacts)[0] if guard else []
        names, confidence = {method.name for method in methods}, _Confidence()
        if names <= {"monitor"} and self.inputs["input_ids"].is_cpu and len(self.inputs["input_ids"]) > 1:
            methods = [_Unedited(), *methods]
        if "monitor" in names and generation["num_beams"] == 1:
            generation["logits_processor"] = [*generation.get("logits_processor", ()), confidence]
        single = generation["num_beams"] == 1 and not any(method.needs_whole_prompt for method in methods)
        inputs = dict(self.inputs)
        if single and self._features and layout.prompt_is_causal:
            inputs = {name: value for name, value in inputs.items() if name in PER_TOKEN} | self._resume()
        with self.encoded():
            guarding = {"halluguard": methods or False, "halluguard_artifacts": artifacts}
            output = generate(model, **inputs, **guarding, **generation, return_dict_in_generate=True)
        traces = {name: each for name, each in vars(output.halluguard).items() if each is not None} if methods else {}
        if confidence.steps:
            traces["confidence"] = torch.stack(confidence.steps, dim=1)
        answers, ends = [], layout.end_token_ids
        for row, tokens in enumerate(output.sequences[:, self.inputs["input_ids"].shape[1] :].tolist()):
            tokens = _through_end(tokens, ends)
            text = self.responder.tokenizer.decode(tokens, skip_special_tokens=True).strip()
            answers.append(
                Answer(text, tokens, {name: each[row, : len(tokens)].tolist() for name, each in traces.items()})
            )
        return answers

    def _resume(self) -> dict[str, Any]:
        cache, positions = self._prefix
        return {CACHE: copy.deepcopy(cache), "position_ids": positions}

    @cached_property
    def _prefix(self) -> tuple[Any, torch.Tensor]:
        """No method edits a position before the prompt's last, so the cache up to there is the same for all."""
        model = self.responder.layout.model
        positions = model._prepare_position_ids_for_generation(self.inputs["input_ids"], dict(self.inputs))
        inputs = {name: value[:, :-1] if name in PER_TOKEN else value for name, value in self.inputs.items()}
        inputs |= {CACHE: growing_cache(model.config), "position_ids": positions[..., :-1]}
        with self.encoded():
            generate(self.responder.model, **inputs, **GREEDY, max_new_tokens=1, halluguard=False)
        return inputs[CACHE], positions


def _through_end(tokens: list[int], ends: Sequence[int]) -> list[int]:
    return tokens[: next((place + 1 for place, token in enumerate(tokens) if token in ends), None)]


def _parts(chat: Messages, kind: str) -> list[Any]:
    return [part[kind] for message in chat for part in message["content"] if part["type"] == kind]


def _messages(photo: Image.Image | None, turns: Sequence[str]) -> Messages:
    messages: Messages = [
        {"role": ("user", "assistant")[index % 2], "content": [{"type": "text", "text": text}]}
        for index, text in enumerate(turns)
    ]
    if photo:
        messages[0]["content"].insert(0, {"type": "image", "image": photo})
    return messages
