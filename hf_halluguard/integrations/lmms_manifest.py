"""The entry point that lmms-eval reads at every start. It loads nothing else."""

from lmms_eval.models.registry_v2 import ModelManifest

MANIFEST = ModelManifest("halluguard", chat_class_path="hf_halluguard.integrations.lmms_model.GuardedModel")
