"""Where the supported releases of transformers differ."""

import inspect

from transformers import GenerationMixin

# The keyword, and the output field, of the key-value cache.
CACHE = (
    "cache"
    if "cache" in inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
    else "past_key_values"
)
