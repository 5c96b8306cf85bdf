"""`lmms-eval --model halluguard --model_args pretrained=MODEL,method=auto`."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NoReturn

from accelerate import Accelerator
from lmms_eval.api.model import lmms
from lmms_eval.protocol import ChatMessages

from hf_halluguard.cli import options
from hf_halluguard.cli.loading import Dtype, Loading
from hf_halluguard.data.photos import find_photos
from hf_halluguard.defaults import MAX_NEW_TOKENS
from hf_halluguard.errors import HalluGuardError
from hf_halluguard.progress import track
from hf_halluguard.runtime.keyword import generate
from hf_halluguard.runtime.responder import GREEDY, Messages, Responder


class GuardedModel(lmms):
    is_simple = False

    def __init__(
        self,
        pretrained: str = options.DEFAULT_MODEL,
        method: str = "auto",
        artifacts: str | None = None,
        batch_size: int | str = 1,
        device: str | None = None,
        dtype: Dtype = "auto",
        revision: str | None = None,
        max_tiles: int | None = None,
        max_pixels: int | None = None,
        max_batch_size: int | None = None,  # lmms-eval passes it to every model
    ) -> None:
        super().__init__()
        self.guard, self.artifacts, self.batch_size = options.guards([method]) or False, artifacts, int(batch_size)
        loading = Loading(device or "auto", dtype, revision, max_tiles=max_tiles, max_pixels=max_pixels)
        self.responder = Responder(*loading.open(pretrained))
        self.accelerator, self.device = Accelerator(), self.responder.model.device
        self._rank, self._world_size = self.accelerator.process_index, self.accelerator.num_processes

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        alike = [list(group) for _, group in groupby(requests, key=lambda request: request.args[2])]
        size = self.batch_size
        batches = [group[start : start + size] for group in alike for start in range(0, len(group), size)]
        return [text for batch in track(batches, "Answering") for text in self._answer(batch, batch[0].args[2])]

    def _answer(self, requests: Sequence[Any], settings: Mapping[str, Any]) -> list[str]:
        generation = {"max_new_tokens": MAX_NEW_TOKENS, **GREEDY, **settings}
        stops = generation.pop("until", None) or []
        generation["do_sample"] = bool(generation.get("temperature")) and settings.get("do_sample", True)
        if not generation["do_sample"]:
            generation = {name: value for name, value in generation.items() if name not in ("temperature", "top_p")}
        inputs = self.responder.encode([self._chat(request) for request in requests])
        guarding = {"halluguard": self.guard, "halluguard_artifacts": self.artifacts}
        tokens = generate(self.responder.model, **inputs, **generation, **guarding)[:, inputs["input_ids"].shape[1] :]
        texts = [text.strip() for text in self.responder.tokenizer.batch_decode(tokens, skip_special_tokens=True)]
        # "\n\n" is the default of tasks that name none, and would cut every description at its first paragraph.
        for stop in set([stops] if isinstance(stops, str) else stops) - {"\n\n", ""}:
            texts = [text.partition(stop)[0] for text in texts]
        return texts

    def _chat(self, request: Any) -> Messages:
        _, to_messages, _, document, task, split = request.args
        messages = ChatMessages(messages=to_messages(self.task_dict[task][split][document])).to_hf_messages()
        for part in (part for message in messages for part in message["content"]):
            if part["type"] == "image":
                part["image"] = find_photos([part["image"]])[0]()
            elif part["type"] != "text":
                raise HalluGuardError(f"The task {task} has {part['type']}, and this model takes images and text.")
        return messages

    def loglikelihood(self, requests: Sequence[Any]) -> NoReturn:
        raise HalluGuardError("A guard acts while the model generates; choose the task's generate_until form.")

    def generate_until_multi_round(self, requests: Sequence[Any]) -> NoReturn:
        raise HalluGuardError("Tasks of several rounds are not supported; choose a generate_until task.")
