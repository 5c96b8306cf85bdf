"""One photo, described plainly and under each guard."""

from PIL import Image
from skimage.data import coffee
from transformers import AutoModelForImageTextToText, AutoProcessor

import hf_halluguard

name = "HuggingFaceTB/SmolVLM-256M-Instruct"
model = AutoModelForImageTextToText.from_pretrained(name, dtype="float32")  # most CPUs emulate bfloat16, slowly
processor = AutoProcessor.from_pretrained(name)
content = [{"type": "image", "image": Image.fromarray(coffee())}, {"type": "text", "text": "Describe the image."}]
inputs = processor.apply_chat_template(
    [{"role": "user", "content": content}],
    add_generation_prompt=True,
    tokenize=True,
    return_dict=True,
    return_tensors="pt",
    processor_kwargs={"do_image_splitting": False},  # one tile, which is quick on a CPU
)

hf_halluguard.enable()
for guard in (None, "auto", "savae", "tlvs"):
    output = model.generate(**inputs, max_new_tokens=256, halluguard=guard)
    text = processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    print(f"--- {guard or 'plain'}\n{text.strip()}")
