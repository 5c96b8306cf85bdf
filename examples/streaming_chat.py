"""A chat about one photo, with each answer streamed: python streaming_chat.py MODEL PHOTO, then type questions."""

import sys

from transformers import AutoModelForImageTextToText, AutoProcessor, TextStreamer

import hf_halluguard

name, photo = sys.argv[1:]
model, processor = AutoModelForImageTextToText.from_pretrained(name), AutoProcessor.from_pretrained(name)
hf_halluguard.enable()

chat = []
for question in sys.stdin:
    shown = [] if chat else [{"type": "image", "path": photo}]
    chat.append({"role": "user", "content": [*shown, {"type": "text", "text": question.strip()}]})
    inputs = processor.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    streamer = TextStreamer(processor.tokenizer, skip_prompt=True, skip_special_tokens=True)
    output = model.generate(**inputs, max_new_tokens=128, streamer=streamer, halluguard="auto")
    answer = processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    chat.append({"role": "assistant", "content": [{"type": "text", "text": answer.strip()}]})
