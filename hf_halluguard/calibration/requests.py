"""A probe that tells a request for a description from any other prompt."""

from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import normalize

from hf_halluguard.calibration.probes import fit_probe
from hf_halluguard.methods.request import probed_layer
from hf_halluguard.runtime.blind import blind_state
from hf_halluguard.runtime.prompt import Prompt
from hf_halluguard.runtime.responder import Responder

# One conversation on each line, with | between its turns: + asks for a description and no more, and - does not.
_REQUESTS = Path(__file__).with_name("requests.txt")
_RIDGE = 10.0


def fit_request_probe(responder: Responder, prompt: str, marker_ids: Sequence[int]) -> Tensor:
    lines = [*_REQUESTS.read_text(encoding="utf-8").splitlines(), f"+ {prompt}"]
    photo, layer = Image.new("RGB", (224, 224), "grey"), probed_layer(responder.layout.shape.layers)
    prompts = (Prompt.read(responder.layout, responder.inputs([photo], [line[2:].split(" | ")])) for line in lines)
    states = torch.cat([blind_state(responder.layout, each, marker_ids, layer) for each in prompts])
    return fit_probe(normalize(states.float(), dim=-1), torch.tensor([line[0] == "+" for line in lines]), _RIDGE)
