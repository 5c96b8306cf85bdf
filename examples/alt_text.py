"""Alt text for a folder, with the words to check in [brackets]: python alt_text.py MODEL FOLDER"""

import sys
from pathlib import Path

from transformers import AutoModelForImageTextToText, AutoProcessor

import hf_halluguard

name, folder = sys.argv[1:]
model, processor = AutoModelForImageTextToText.from_pretrained(name), AutoProcessor.from_pretrained(name)
hf_halluguard.enable()

for photo in sorted(path for path in Path(folder).iterdir() if path.suffix.lower() in (".jpg", ".jpeg", ".png")):
    content = [{"type": "image", "path": str(photo)}, {"type": "text", "text": "Describe the image."}]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    out = model.generate(**inputs, max_new_tokens=256, halluguard="auto", return_dict_in_generate=True)
    text, spans = hf_halluguard.flag_risky(processor.tokenizer, out.sequences[0], out.halluguard.risk[0])
    for span in reversed(spans):
        text = f"{text[: span.start]}[{span.text}]{text[span.end :]}"
    print(f"{photo.name}: {text}")
