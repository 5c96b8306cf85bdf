"""One teacher-forced pass with the image and one without, reduced to the little that fitting needs."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from hf_halluguard.calibration.samples import Sample
from hf_halluguard.methods.base import Processor, log_probabilities
from hf_halluguard.methods.savae import lens_tokens
from hf_halluguard.methods.tlvs import sensitivity
from hf_halluguard.runtime.forcing import ForcedAnswer
from hf_halluguard.runtime.layout import Layout
from hf_halluguard.runtime.responder import Responder

_EXTREME_SHARE = 0.05  # of the words, at either end of Δ
_MOST_ATTENDED = 10


class Recorder(Processor):
    """Keeps what one forced answer of T tokens shows, for a prompt with N image tokens."""

    def __init__(self, layout: Layout, image: Tensor, rows: Sequence[int] = ()) -> None:
        super().__init__()
        self.layout, self.image, self.rows = layout, image[0], list(rows)
        self.weight_layers, self.output_layers = layout.attention_layers, range(layout.shape.layers)
        self.masses: dict[int, Tensor] = {}  # [H, T]: each head's attention on the image
        self.attention = torch.zeros(())  # [T, N], summed over layers and heads
        self.by_head: dict[int, Tensor] = {}  # [H, rows, N]
        self.answer_states: dict[int, Tensor] = {}  # [T, D]
        self.image_states: dict[int, Tensor] = {}  # [N, D]

    def read_weights(self, layer: int, weights: Tensor, image: Tensor) -> None:
        on_image = weights[0][..., image.flatten() > 0]
        self.masses[layer], self.by_head[layer] = on_image.sum(-1).cpu(), on_image[:, self.rows].cpu()
        self.attention = self.attention + on_image.sum(0).cpu()

    def edit_output(self, layer: int, hidden: Tensor) -> Tensor:
        self.answer_states[layer] = hidden[0].to("cpu", torch.float32, copy=True)
        return hidden

    def read_prompt(self, layer: int, hidden: Tensor, start: int) -> None:
        self.image_states[layer] = hidden[0, self.image.to(hidden.device)]

    def stacked(self, by_layer: dict[int, Tensor]) -> Tensor:
        """[L, ...], with zeros for layers that have no attention."""
        nothing = torch.zeros_like(next(iter(by_layer.values())))
        return torch.stack([by_layer.get(layer, nothing) for layer in range(self.layout.shape.layers)])

    def trajectories(self, image_tokens: Tensor) -> Tensor:
        """[tokens, layers]: the logit lens of these image tokens."""
        states = [each[image_tokens.to(each.device)] for each in self.image_states.values()]
        return torch.stack([lens_tokens(each, self.layout.lens).cpu() for each in states], dim=1)


@dataclass(frozen=True)
class Record:
    object_tokens: Sequence[int]  # the real ones, or their stand-ins
    image_attention: Tensor  # [L, H], summed over the object tokens
    mention_attention: Tensor  # [first mentions, L, H]
    trajectories: Tensor  # [distinct most attended image tokens, L]
    times_attended: Tensor  # how many object tokens have each of those among theirs
    difference: Tensor  # [L, D]: image-dependent words' states minus the others'
    norms: Tensor  # [L], of the residual stream
    sensitivity: Tensor  # [T]


@torch.no_grad()
def record(responder: Responder, sample: Sample, marker_ids: Sequence[int]) -> Record:
    forced = ForcedAnswer(responder, sample.chat, sample.tokens)
    recorder = Recorder(responder.layout, forced.prompt.image)
    logits, blind = forced.logits(recorder), forced.blind_logits(marker_ids)
    gain = (log_probabilities(logits) - log_probabilities(blind)).gather(1, forced.tokens[:, None])[:, 0].cpu()
    delta = torch.stack([gain[word.start : word.stop].sum() for word in sample.words])
    starts = torch.tensor([word.start for word in sample.words])
    few = max(1, round(_EXTREME_SHARE * len(starts)))

    objects = sample.real_mentions if sample.present is not None else starts[delta.topk(few).indices].tolist()
    attention = recorder.attention[objects]
    attended, times = attention.topk(min(_MOST_ATTENDED, attention.shape[1])).indices.unique(return_counts=True)

    masses, states = recorder.stacked(recorder.masses), recorder.stacked(recorder.answer_states)
    by_dependence = normalize(states[:, starts[delta.abs().argsort()]], dim=-1)
    return Record(
        object_tokens=objects,
        image_attention=masses[..., objects].sum(-1),
        mention_attention=masses[..., list(sample.first_mentions)].permute(2, 0, 1),
        trajectories=recorder.trajectories(attended),
        times_attended=times,
        difference=by_dependence[:, -few:].mean(1) - by_dependence[:, :few].mean(1),
        norms=states.norm(dim=-1).median(1).values,
        sensitivity=sensitivity(logits, blind).cpu(),
    )
