"""Whether a prompt asks for a description, for the methods that would harm any other answer."""

from torch import Tensor
from torch.nn.functional import normalize

from hf_halluguard.methods.base import Context


def guarded_rows(context: Context, method: str, descriptions_only: bool) -> Tensor:
    """[R]: the rows that a method acts on. A logistic probe on the blind prompt's last token finds descriptions."""
    rows = context.image.any(-1)
    if not (descriptions_only and rows.any()):
        return rows
    weights = context.tensor(f"{method}.probe", context.shape.hidden_size + 1)
    state = context.blind_state(probed_layer(context.shape.layers))
    return rows & (normalize(state.to(weights), dim=-1) @ weights[:-1] + weights[-1] > 0)


def probed_layer(layers: int) -> int:
    return layers * 2 // 3
