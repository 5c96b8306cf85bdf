"""The keyword through transformers' pipeline: python pipeline.py MODEL PHOTO"""

import sys

from transformers import pipeline

import hf_halluguard

name, photo = sys.argv[1:]
hf_halluguard.enable()

describe = pipeline("image-text-to-text", name)
chat = [
    {"role": "user", "content": [{"type": "image", "path": photo}, {"type": "text", "text": "Describe the image."}]}
]
(result,) = describe(chat, return_full_text=False, generate_kwargs={"max_new_tokens": 256, "halluguard": "auto"})
print(result["generated_text"])
