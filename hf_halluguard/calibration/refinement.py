"""TLVS's second step: train the steering vectors, the way they will run."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from hf_halluguard.artifacts.calibration import Calibration
from hf_halluguard.calibration.object_loss import ObjectLoss, expected_repeats
from hf_halluguard.calibration.samples import Sample
from hf_halluguard.calibration.training import mean_gradient, train
from hf_halluguard.calibration.tuning import yes_no_questions
from hf_halluguard.data.corrections import Correction
from hf_halluguard.evaluation.pope import Question
from hf_halluguard.methods.tlvs import TLVS, FixedSteering, margin, sensitivity
from hf_halluguard.runtime.forcing import ForcedAnswer
from hf_halluguard.runtime.responder import Chat, Responder

_KL_WEIGHT, _PROXIMITY_WEIGHT, _PAPER_RATE, _PAPER_STEP = 0.05, 0.1, 5e-4, 8
_OBJECT_RATE, _OBJECT_STEP = 0.35, 4  # the rate is in typical entries of a unit vector
_OBJECT_KL_WEIGHT = 10.0
_TRAINED_TOKENS = 112  # of each description
_REPEAT_WEIGHT = 0.15  # or the vectors learn that saying the same again invents nothing
_LEVELLING_PHOTOS = 32
_LONGEST_CORRECTION = 512  # tokens


@dataclass(frozen=True)
class Refinement:
    responder: Responder
    calibration: Calibration
    method: TLVS  # the settings that it trains under

    def on_corrections(self, corrections: Sequence[Correction]) -> tuple[Tensor, dict[str, Any]]:
        by_photo = defaultdict(list)
        for correction in corrections:
            by_photo[correction.photo].append(correction)
        return self._trained(self.correction_loss, list(by_photo.values()), _PAPER_RATE, _PAPER_STEP)

    def on_labels(self, samples: Sequence[Sample], objects: ObjectLoss) -> tuple[Tensor, dict[str, Any]]:
        def loss(vectors: Tensor, sample: Sample) -> Tensor:
            tokens = sample.tokens[:_TRAINED_TOKENS]
            steered, plain = self.logits(vectors, sample.chat, tokens)
            drift = _OBJECT_KL_WEIGHT * sensitivity(plain, steered).mean()
            return objects.of_mentions(sample, steered) + drift + _REPEAT_WEIGHT * expected_repeats(steered, tokens)

        rate = _OBJECT_RATE * self.responder.layout.shape.hidden_size**-0.5
        vectors, findings = self._trained(loss, [[sample] for sample in samples], rate, _OBJECT_STEP)
        return self.levelled(vectors, yes_no_questions(samples[:_LEVELLING_PHOTOS], pairs=1)), findings

    def levelled(self, vectors: Tensor, questions: Sequence[Question]) -> Tensor:
        """Vectors that name more objects also favour "yes". One Newton step, the shortest, takes that tilt out."""
        if not questions:
            return vectors
        tilt, slope = mean_gradient(self.tilt, vectors, questions, "Levelling yes and no")
        return normalize(vectors - tilt * slope / slope.square().sum().clamp(min=1e-12), dim=-1)

    def tilt(self, vectors: Tensor, question: Question) -> Tensor:
        """How much steering adds to the log-odds of yes against no."""
        yes, no = (self.responder.answer_tokens(question.text, word)[0] for word in ("Yes", "No"))
        steered, plain = self.logits(vectors, Chat(question.photo, [question.text]), [yes])
        added = steered[0] - plain[0]
        return added[yes] - added[no]

    def correction_loss(self, vectors: Tensor, correction: Correction) -> Tensor:
        """The paper's: NLL + β·KL(steered ‖ unsteered) + γ·proximity."""
        chat = Chat(correction.photo, [correction.question])
        tokens = self.responder.answer_tokens(correction.question, correction.answer)[:_LONGEST_CORRECTION]
        steered, plain = self.logits(vectors, chat, tokens)
        likelihood = cross_entropy(steered, torch.tensor(tokens, device=steered.device))
        proximity = (normalize(vectors, dim=-1) - self.calibration.tensor("tlvs.directions")).square().mean()
        return likelihood + _KL_WEIGHT * sensitivity(steered, plain).mean() + _PROXIMITY_WEIGHT * proximity

    def logits(self, vectors: Tensor, chat: Chat, tokens: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Steered and unsteered. The gate reads the unsteered pass, so that all tokens can be trained at once."""
        forced, calibration = ForcedAnswer(self.responder, chat, tokens), self.calibration
        with torch.no_grad():
            plain = forced.logits()
            sensitivities = sensitivity(plain, forced.blind_logits(calibration.config.marker_ids))
        gate, margins = self.method.filled(None).gate(calibration.tensor("tlvs.gate")), margin(plain)
        earlier = [0, *range(len(tokens) - 1)]  # λ lags by a token, and the first comes from the rehearsal
        strengths = torch.stack([gate.advance(sensitivities[step], margins[step]) for step in earlier])
        steering = FixedSteering(normalize(vectors, dim=-1) * calibration.tensor("tlvs.scales"), strengths[None])
        return forced.logits(steering), plain

    def _trained(self, loss: Any, by_photo: Sequence[Any], rate: float, step: int) -> tuple[Tensor, dict[str, Any]]:
        vectors, findings = train(
            self.calibration.tensor("tlvs.directions"), loss, by_photo, rate, step, "Refining tlvs"
        )
        return normalize(vectors, dim=-1), findings
