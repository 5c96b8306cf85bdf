"""Readers of photos, COCO files, questions and corrections. Nothing here imports torch."""
