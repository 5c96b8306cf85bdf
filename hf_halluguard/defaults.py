"""The protocol's constants, where the command can read them without loading torch."""

PROMPT = "Please help me describe the image in detail."
MAX_NEW_TOKENS = 256
BATCH_SIZE = 32
MAX_PHOTOS = 400  # of a calibration
TUNING_PHOTOS = 96
DETECTOR = "facebook/detr-resnet-50"
