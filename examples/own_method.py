"""A method of your own, which adds a constant to every score on the image: python own_method.py MODEL PHOTO"""

import sys
from dataclasses import dataclass

from transformers import AutoModelForImageTextToText, AutoProcessor

import hf_halluguard


@dataclass(frozen=True)
class Spotlight(hf_halluguard.Method):
    name = "spotlight"

    bonus: float = 0.5

    def start(self, context):
        return SpotlightProcessor(self.bonus, context.attention_layers)


class SpotlightProcessor(hf_halluguard.Processor):
    def __init__(self, bonus, layers):
        super().__init__()
        self.bonus, self.score_layers = bonus, layers

    def edit_scores(self, layer, scores, image):
        return scores + self.bonus * image  # [rows, heads, queries, keys]; image is 1 on the image's keys


name, photo = sys.argv[1:]
model, processor = AutoModelForImageTextToText.from_pretrained(name), AutoProcessor.from_pretrained(name)
content = [{"type": "image", "path": photo}, {"type": "text", "text": "Describe the image."}]
inputs = processor.apply_chat_template(
    [{"role": "user", "content": content}],
    add_generation_prompt=True,
    tokenize=True,
    return_dict=True,
    return_tensors="pt",
)
for guard in (None, [Spotlight(), "contrast"]):
    output = hf_halluguard.generate(model, **inputs, max_new_tokens=64, halluguard=guard)
    print(processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
