"""Probes that tell a request for a description from any other prompt."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import normalize

from hf_halluguard.calibration.probes import fit_probe
from hf_halluguard.methods.request import probed_layer
from hf_halluguard.runtime.blind import blind_state
from hf_halluguard.runtime.prompt import Prompt
from hf_halluguard.runtime.responder import Responder

# One conversation on each line, with | between its turns. + asks for a description and no more, ~ for a short one,
# and - for something else.
_REQUESTS = Path(__file__).with_name("requests.txt")
_RIDGE = 10.0


class RequestProbes(NamedTuple):
    any_length: Tensor
    full_length: Tensor  # not for a caption, which methods trained on long text make longer and clumsier


def fit_request_probes(responder: Responder, prompt: str, marker_ids: Sequence[int]) -> RequestProbes:
    lines = [*_REQUESTS.read_text(encoding="utf-8").splitlines(), f"+ {prompt}"]
    photo, layer = Image.new("RGB", (224, 224), "grey"), probed_layer(responder.layout.shape.layers)
    prompts = (Prompt.read(responder.layout, responder.inputs([photo], [line[2:].split(" | ")])) for line in lines)
    states = torch.cat([blind_state(responder.layout, each, marker_ids, layer) for each in prompts])
    labels = (torch.tensor([line[0] in marks for line in lines]) for marks in ("+~", "+"))
    return RequestProbes(*(fit_probe(normalize(states.float(), dim=-1), each, _RIDGE) for each in labels))
