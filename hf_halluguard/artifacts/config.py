"""What an artifact's config.json holds."""

from typing import Any

import msgspec

FORMAT_VERSION = 1

# bfloat16, the coarsest type that a checkpoint is recast to, rounds by at most this share of a weight.
_RECAST_ERROR = 2**-8 + 2**-11
_FLOAT16_UNDERFLOW = 1e-7


class Shape(msgspec.Struct, frozen=True):
    layers: int
    heads: int
    hidden_size: int
    vocab_size: int

    def __str__(self) -> str:
        return f"{self.layers} layers of {self.heads} heads, width {self.hidden_size}, {self.vocab_size} tokens"


class Checkpoint(msgspec.Struct, frozen=True):
    """A model's identity. The fingerprint is a sample of weights that quantisers leave alone."""

    name: str
    revision: str | None
    shape: Shape
    fingerprint: tuple[float, ...]

    def matches(self, other: Checkpoint) -> bool:
        if self.shape != other.shape or len(self.fingerprint) != len(other.fingerprint):
            return False
        return all(
            abs(ours - theirs) <= _RECAST_ERROR * max(abs(ours), abs(theirs)) + _FLOAT16_UNDERFLOW
            for ours, theirs in zip(self.fingerprint, other.fingerprint, strict=True)
        )


class ArtifactConfig(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    base_model: Checkpoint
    image_tokens: dict[str, int] = {}  # method name -> those of a typical photo that it was calibrated on
    marker_ids: tuple[int, ...] = ()  # tokens that the processor puts around and between image tokens
    settings: dict[str, dict[str, Any]] = {}  # method name -> its fields
    recipe: list[dict[str, Any]] = []  # the methods that "auto" stands for
    calibrated_on: dict[str, dict[str, Any]] = {}  # method name -> photos, prompt, findings, tuning trials
    results: dict[str, Any] = {}  # benchmark name -> its report
    tensors_sha256: str = ""
