"""One request's answer, produced on the model's thread and read piece by piece on the server's."""

import asyncio
import threading
from typing import Any

import jinja2
import torch
from transformers import TextStreamer

from hf_halluguard.errors import HalluGuardError
from hf_halluguard.integrations.chat_request import ChatRequest
from hf_halluguard.runtime.guards import Artifacts, Guard
from hf_halluguard.runtime.keyword import generate
from hf_halluguard.runtime.responder import Responder

DEFAULT_NEW_TOKENS = 1024


class Completion(TextStreamer):
    def __init__(self, responder: Responder, request: ChatRequest) -> None:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        super().__init__(responder.tokenizer, skip_prompt=True, **options)
        self.responder, self.request = responder, request
        self.halted = threading.Event()  # the client has gone, or a stop text has come
        self.finish_reason, self.usage = "stop", dict[str, int]()
        self._pieces: asyncio.Queue[str | Exception | None] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()
        self._text, self._sent = "", 0

    async def next_piece(self) -> str | None:
        """None at the end."""
        if isinstance(piece := await self._pieces.get(), Exception):
            raise piece
        return piece

    def run(self, guard: Guard | bool, artifacts: Artifacts) -> None:
        try:
            if not self.halted.is_set():
                self._generate(guard, artifacts)
            self._send(None)
        except Exception as error:
            self._send(error)

    def _generate(self, guard: Guard | bool, artifacts: Artifacts) -> None:
        request, layout = self.request, self.responder.layout
        try:
            inputs = self.responder.encode([request.chat()])
        except (ValueError, IndexError, StopIteration, jinja2.TemplateError) as error:
            raise HalluGuardError(f"The model's processor refuses these messages: {error}") from None
        length, context = inputs["input_ids"].shape[1], layout.text_config.max_position_embeddings
        if length >= context:
            raise HalluGuardError(f"The prompt has {length} tokens, and the model's context holds {context}.")
        limit = min(request.max_completion_tokens or request.max_tokens or DEFAULT_NEW_TOKENS, context - length)
        if request.seed is not None:
            torch.manual_seed(request.seed)
        options = {"num_beams": 1, "max_new_tokens": limit, "streamer": self, "stopping_criteria": [self._is_halted]}
        guarding = {"halluguard": guard, "halluguard_artifacts": artifacts}
        tokens = generate(self.responder.model, **inputs, **request.sampling, **options, **guarding)[0, length:]
        if len(tokens) == limit and not self.halted.is_set() and int(tokens[-1]) not in layout.end_token_ids:
            self.finish_reason = "length"
        self.usage = {"prompt_tokens": length, "completion_tokens": len(tokens), "total_tokens": length + len(tokens)}

    def _is_halted(self, input_ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return input_ids.new_full((len(input_ids),), self.halted.is_set(), dtype=torch.bool)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        """Holds back what may be the start of a stop text, or space that may end the answer."""
        if self.halted.is_set():
            return
        self._text, stops = (self._text + text).lstrip(), self.request.stop_texts
        end = len(self._text) - (0 if stream_end else max(map(len, stops), default=1) - 1)
        if found := [self._text.index(stop) for stop in stops if stop in self._text]:
            end = min(found)
            self.halted.set()
        if piece := self._text[self._sent : max(end, 0)].rstrip():
            self._sent += len(piece)
            self._send(piece)

    def _send(self, piece: str | Exception | None) -> None:
        self._loop.call_soon_threadsafe(self._pieces.put_nowait, piece)
