"""Every guard's answers to every item: batched, resumable, and shared among processes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_halluguard.artifacts.calibration import Calibration
from hf_halluguard.defaults import BATCH_SIZE
from hf_halluguard.evaluation.benchmark import Item
from hf_halluguard.evaluation.journal import Journal, item_key
from hf_halluguard.runtime.guards import Artifacts, Guard, resolve
from hf_halluguard.runtime.processes import shared_map
from hf_halluguard.runtime.responder import Answer, Batch, Chat, Responder

# A batch is cut short at this many image tokens, so that many tiles need no more memory than few.
_IMAGE_TOKENS_A_BATCH = 12_000


@dataclass(frozen=True)
class Answering:
    responder: Responder
    batch_size: int = BATCH_SIZE
    folder: Path | None = None  # of the journals

    def run(
        self,
        items: Sequence[Item],
        guards: Mapping[str, Guard | None],
        artifacts: Artifacts,
        description: str,
        **generation: Any,
    ) -> dict[str, list[list[Answer]]]:
        """Label -> item -> turn."""
        journals = {
            label: Journal(self.folder, self.settings(guard, artifacts) | generation) for label, guard in guards.items()
        }
        keys = [item_key(item) for item in items]

        def answer(places: range) -> dict[str, list[list[Answer]]]:
            batches: dict[tuple[int, ...], Batch] = {}
            for label, journal in journals.items():
                if missing := tuple(place for place in places if keys[place] not in journal.answers):
                    asked = [items[place] for place in missing]
                    if missing not in batches:
                        batches[missing] = self.responder.batch(
                            [Chat(each.photo, each.questions[:1]) for each in asked]
                        )
                    answers = self._converse(batches[missing], asked, guards[label], artifacts, generation)
                    journal.add(
                        {keys[place]: (items[place], each) for place, each in zip(missing, answers, strict=True)}
                    )
            return {label: [journal.answers[keys[place]] for place in places] for label, journal in journals.items()}

        size = self._batch_size(items)
        chunks = [range(start, min(start + size, len(items))) for start in range(0, len(items), size)]
        done = shared_map(answer, chunks, description)
        return {label: [answers for chunk in done for answers in chunk[label]] for label in guards}

    def settings(self, guard: Guard | None, artifacts: Artifacts) -> dict[str, Any]:
        """All that decides a guard's answers, besides the items and generate's arguments."""
        layout = self.responder.layout
        settings = {"model": self.responder.identity, "defaults": layout.model.generation_config.to_json_string()}
        if not guard:
            return settings
        methods, calibration = resolve(layout, guard, artifacts)
        described = [(repr(method), repr(method.filled(calibration))) for method in methods]
        if calibration is None:
            return settings | {"methods": described}
        names = {method.name for method in methods}
        used = {name: tensor for name, tensor in calibration.tensors.items() if name.partition(".")[0] in names}
        config = calibration.config
        tokens = {name: config.image_tokens.get(name) for name in names}
        return settings | {
            "methods": described,
            "calibration": (Calibration(config, used).checksum, tokens, config.marker_ids),
        }

    def _batch_size(self, items: Sequence[Item]) -> int:
        photo = next((item.photo for item in items if item.photo), None)
        tokens = self.responder.image_tokens(photo()) if photo else 1
        return max(1, min(self.batch_size, _IMAGE_TOKENS_A_BATCH // max(tokens, 1)))

    def _converse(
        self,
        batch: Batch,
        items: Sequence[Item],
        guard: Guard | None,
        artifacts: Artifacts,
        generation: Mapping[str, Any],
    ) -> list[list[Answer]]:
        answers = [[answer] for answer in batch.answer(guard, artifacts, **generation)]
        while going := [
            (item, so_far) for item, so_far in zip(items, answers, strict=True) if len(so_far) < len(item.questions)
        ]:
            chats = [Chat(item.photo, _turns(item.questions, so_far)) for item, so_far in going]
            replies = self.responder.batch(chats).answer(guard, artifacts, **generation)
            for (_, so_far), reply in zip(going, replies, strict=True):
                so_far.append(reply)
        return answers


def texts(answers: Sequence[Sequence[Answer]]) -> list[list[str]]:
    return [[answer.text for answer in turns] for turns in answers]


def _turns(questions: Sequence[str], answers: Sequence[Answer]) -> list[str]:
    earlier = [text for question, answer in zip(questions, answers, strict=False) for text in (question, answer.text)]
    return [*earlier, questions[len(answers)]]
