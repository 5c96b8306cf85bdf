"""Teacher forcing: a known answer in one pass, through the hooks that generation uses."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from hf_halluguard.methods.base import Processor
from hf_halluguard.runtime.attention import Keys
from hf_halluguard.runtime.forward import Forward, Hooks, hooked
from hf_halluguard.runtime.prompt import TOKEN_TYPES, Prompt
from hf_halluguard.runtime.responder import Chat, Responder


class ForcedAnswer:
    """One chat and T answer tokens. Row t of any logits is the one that predicts token t."""

    def __init__(self, responder: Responder, chat: Chat, tokens: Sequence[int]) -> None:
        self.responder, self.batch = responder, responder.batch([chat])
        self.prompt = Prompt.read(responder.layout, self.batch.inputs)
        self.tokens = torch.tensor(tokens, device=self.prompt.image.device)

    def logits(self, *processors: Processor) -> Tensor:
        """[T, V] with the image, and the processors' edits at every answer position."""
        layout, width = self.responder.layout, len(self.tokens)
        total, hooks = self.prompt.length + width - 1, Hooks(processors, layout.shape.layers)

        def read_layer(layer: int, hidden: Tensor) -> None:
            if hidden.shape[1] == total:  # Gemma 4's last layers skip the prompt
                for processor in processors:
                    processor.read_prompt(layer, hidden[:, : self.prompt.length], 0)

        forward = Forward(hooks, Keys(total, None, self.prompt.image.float()), width, read_layer)
        with hooked(layout, hooks), self.batch.encoded():
            return (
                forward.run(self.responder.model, self._continued(dict(self.batch.inputs))).logits[0, -width:].float()
            )

    @torch.no_grad()
    def blind_logits(self, marker_ids: Sequence[int]) -> Tensor:
        inputs = self.prompt.blind(marker_ids)
        del inputs["position_ids"]
        return self.responder.layout.model(**self._continued(inputs)).logits[0, -len(self.tokens) :].float()

    def _continued(self, inputs: dict[str, Any]) -> dict[str, Any]:
        layout, added = self.responder.layout, len(self.tokens) - 1
        inputs["input_ids"] = torch.cat([inputs["input_ids"], self.tokens[None, :-1]], dim=1)
        inputs["attention_mask"] = pad(inputs["attention_mask"], (0, added), value=1)
        for name in inputs.keys() & TOKEN_TYPES:  # type 0 is text, except in PaliGemma, where it is the prompt
            inputs[name] = pad(inputs[name], (0, added), value=int(not layout.prompt_is_causal))
        if layout.model._supports_logits_to_keep():
            inputs["logits_to_keep"] = len(self.tokens)
        return inputs | {"use_cache": False}
