"""Calibrate a model on unlabelled photos, and share the result: python calibrate_and_publish.py MODEL FOLDER REPO"""

import sys

from transformers import AutoModelForImageTextToText, AutoProcessor

import hf_halluguard

name, folder, repo = sys.argv[1:]
model, processor = AutoModelForImageTextToText.from_pretrained(name), AutoProcessor.from_pretrained(name)

calibration = hf_halluguard.calibrate(model, processor, images=folder, methods="savae", max_new_tokens=128)
print(calibration.push_to_hub(repo, private=True))
print(f'Whoever may read it can now pass halluguard="savae", halluguard_artifacts="{repo}".')
