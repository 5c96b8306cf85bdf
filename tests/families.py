"""Tiny random models of every supported family, each with its real processor class."""

import copy
import os
from functools import cache

import numpy as np
import torch
import transformers as tf
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

DEVICE = torch.device(os.environ.get("TEST_DEVICE", "cpu"))
WORDS = (  # noqa: SIM905
    "<pad> <s> </s> <unk> user assistant : . , ? the a is there in on with and of what describe image photo please "
    "yes no red blue green small large two three sits runs stands near under dog cat car bus person chair table bird "
    "horse boat pizza clock bed cup kite sky tree road grass wall water snow room street"
).split()
FRAMES = [
    "<start>",
    "<end>",
    "<break>",
    "<thumbnail>",
    "<fake_token_around_image>",
    "<global-img>",
    *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
    *(f"<|img_row_{row}_col_{column}|>" for row in range(1, 3) for column in range(1, 3)),
]
SPECIALS = ["<image>", "<video>", "<|video|>", "<audio>", "<end_of_utterance>", *FRAMES]
IDS = {token: index for index, token in enumerate(WORDS + SPECIALS)}
IMAGE, VIDEO, START, END = (IDS[token] for token in ("<image>", "<video>", "<start>", "<end>"))
MARKERS = [IDS[token] for token in FRAMES]
LAYERS, HEADS, WIDTH = 4, 4, 32

TEXT = {
    "vocab_size": len(IDS),
    "hidden_size": WIDTH,
    "intermediate_size": 48,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.25,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
# Some configs write into the dict that they are given, so each gets a copy.
VISION = TOWER | {"image_size": 16, "patch_size": 4, "initializer_range": 0.25}
SQUARE = {"height": 16, "width": 16}
GRIDS = [[16, 32], [32, 16]]


def text(model_type, **changes):
    return TEXT | {"model_type": model_type} | changes


def tokenizer(**names):
    words = Tokenizer(models.WordLevel({word: IDS[word] for word in WORDS}, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    plain = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    words.add_special_tokens(SPECIALS)
    names = {"image_token": "<image>", "video_token": "<video>"} | names
    names = {name: token for name, token in names.items() if token}
    return tf.PreTrainedTokenizerFast(tokenizer_object=words, extra_special_tokens=names, **plain)


def template(image="<image>", video="<video>"):
    return (
        "<s>{% for message in messages %} {{ message.role }} {% for part in message.content %}"
        f"{{% if part.type == 'image' %}}{image}{{% elif part.type == 'video' %}}{video}"
        "{% else %} {{ part.text }}{% endif %}{% endfor %}{% endfor %} assistant :"
    )


def clip_processor(processor, images):
    options = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return processor(images, tokenizer(), chat_template=template(), **options)


def llava():
    config = tf.LlavaConfig(text_config=text("llama"), vision_config=dict(VISION), image_token_index=IMAGE)
    return config, clip_processor(
        tf.LlavaProcessor, tf.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=SQUARE)
    )


def llava_next():
    config = tf.LlavaNextConfig(
        text_config=text("mistral", sliding_window=None),
        vision_config=dict(VISION),
        image_token_index=IMAGE,
        image_grid_pinpoints=GRIDS,
    )
    images = tf.LlavaNextImageProcessor(size={"shortest_edge": 16}, crop_size=SQUARE, image_grid_pinpoints=GRIDS)
    return config, clip_processor(tf.LlavaNextProcessor, images)


def llava_onevision():
    config = tf.LlavaOnevisionConfig(
        text_config=text("qwen2"),
        vision_config=dict(VISION),
        image_token_index=IMAGE,
        video_token_index=VIDEO,
        image_grid_pinpoints=GRIDS,
    )
    images = tf.LlavaOnevisionImageProcessor(size=SQUARE, image_grid_pinpoints=GRIDS)
    videos = tf.LlavaOnevisionVideoProcessor(size=SQUARE)
    return config, tf.LlavaOnevisionProcessor(images, tokenizer(), videos, 16, "full", template())


def tiled(config, images):
    config = config(text_config=text("llama"), vision_config=dict(VISION), image_token_id=IMAGE, pad_token_id=0)
    return config, images(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})


def idefics3():
    config, images = tiled(tf.Idefics3Config, tf.Idefics3ImageProcessor)
    return config, tf.Idefics3Processor(images, tokenizer(), 4, template())


def smolvlm():
    config, images = tiled(tf.SmolVLMConfig, tf.SmolVLMImageProcessor)
    return config, tf.SmolVLMProcessor(images, tokenizer(), tf.SmolVLMVideoProcessor(), 4, template())


def qwen(config, processor, videos, vision, **changes):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
    config = config(
        text_config=TEXT | {"rope_parameters": rope} | changes,
        vision_config={"depth": 2, "num_heads": 2, "patch_size": 4, "initializer_range": 0.25} | vision,
        image_token_id=IMAGE,
        video_token_id=VIDEO,
        vision_start_token_id=START,
        vision_end_token_id=END,
    )
    sizes = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 1024}}
    words = tokenizer(vision_start_token="<start>", vision_end_token="<end>")
    chat = template("<start><image><end>", "<start><video><end>")
    return config, processor(tf.Qwen2VLImageProcessor(**sizes), words, videos(**sizes), chat_template=chat)


QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": WIDTH}


def qwen2_vl():
    vision = {"embed_dim": 16, "hidden_size": WIDTH}
    return qwen(tf.Qwen2VLConfig, tf.Qwen2VLProcessor, tf.Qwen2VLVideoProcessor, vision)


def qwen2_5_vl():
    vision = QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]}
    return qwen(tf.Qwen2_5_VLConfig, tf.Qwen2_5_VLProcessor, tf.Qwen2VLVideoProcessor, vision)


def qwen3_vl():
    vision = QWEN_TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
    return qwen(tf.Qwen3VLConfig, tf.Qwen3VLProcessor, tf.Qwen3VLVideoProcessor, vision)


def qwen3_5():
    sizes = {f"linear_{name}": 4 for name in ("key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")}
    kinds = ["linear_attention", "full_attention"] * 2
    vision = QWEN_TOWER | {"num_position_embeddings": 16}
    return qwen(tf.Qwen3_5Config, tf.Qwen3VLProcessor, tf.Qwen3VLVideoProcessor, vision, layer_types=kinds, **sizes)


def internvl():
    config = tf.InternVLConfig(
        text_config=text("qwen2"), vision_config=dict(VISION), image_token_id=IMAGE, image_seq_length=4
    )
    words = tokenizer(start_image_token="<start>", end_image_token="<end>", context_image_token="<image>")
    images, videos = tf.GotOcr2ImageProcessor(size=SQUARE, max_patches=2), tf.InternVLVideoProcessor(size=SQUARE)
    return config, tf.InternVLProcessor(images, words, videos, 4, template())


def mistral3():
    config = tf.Mistral3Config(
        text_config=text("mistral", sliding_window=None),
        vision_config=VISION | {"image_size": 32, "head_dim": 8},
        image_token_index=IMAGE,
    )
    images = tf.PixtralImageProcessor(size={"longest_edge": 32}, patch_size=4)
    return config, tf.PixtralProcessor(images, tokenizer(), 4, 2, template(), "<image>", "<break>", "<end>")


SLIDING = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 16}


def gemma3():
    config = tf.Gemma3Config(
        text_config=TEXT | SLIDING | {"query_pre_attn_scalar": 8},
        vision_config=dict(VISION),
        mm_tokens_per_image=4,
        boi_token_index=START,
        eoi_token_index=END,
        image_token_index=IMAGE,
    )
    words = tokenizer(boi_token="<start>", eoi_token="<end>")
    return config, tf.Gemma3Processor(tf.Gemma3ImageProcessor(size=SQUARE), words, template("<start>"), 4)


def gemma4():
    per_layer = {"vocab_size_per_layer_input": len(IDS), "hidden_size_per_layer_input": 4}
    shared = {"num_kv_shared_layers": 2, "global_head_dim": 16, "final_logit_softcapping": 5.0, "sliding_window": 80}
    config = tf.Gemma4Config(
        text_config=TEXT | SLIDING | per_layer | shared,
        vision_config=TOWER | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 4, "pooling_kernel_size": 2},
        boi_token_id=START,
        eoi_token_id=END,
        image_token_id=IMAGE,
        video_token_id=IDS["<|video|>"],
        audio_token_id=IDS["<audio>"],
    )
    images = tf.Gemma4ImageProcessor(patch_size=4, pooling_kernel_size=2, max_soft_tokens=70)
    words = tokenizer(
        boi_token="<start>", eoi_token="<end>", **dict.fromkeys(["audio_token", "boa_token", "eoa_token"], "<audio>")
    )
    return config, tf.Gemma4Processor(
        tf.Gemma4AudioFeatureExtractor(), images, words, tf.Gemma4VideoProcessor(), template()
    )


def paligemma():
    decoder = text("gemma2", query_pre_attn_scalar=8, attn_logit_softcapping=3.0, final_logit_softcapping=5.0)
    config = tf.PaliGemmaConfig(
        text_config=decoder,
        vision_config=dict(VISION),
        image_token_index=IMAGE,
        projection_dim=WIDTH,
        hidden_size=WIDTH,
    )
    config.vocab_size = len(IDS)
    return config, tf.PaliGemmaProcessor(tf.SiglipImageProcessor(size=SQUARE, image_seq_length=16), tokenizer())


def lfm2_vl():
    config = tf.Lfm2VlConfig(
        text_config=text("lfm2", layer_types=["conv", "full_attention"] * 2, block_multiple_of=8),
        vision_config=TOWER | {"patch_size": 4, "num_patches": 16, "vision_use_head": False},
        image_token_id=IMAGE,
        projector_hidden_size=16,
    )
    images = tf.Lfm2VlImageProcessor(
        encoder_patch_size=4, tile_size=16, min_image_tokens=2, max_image_tokens=6, min_tiles=2, max_tiles=2
    )
    words = tokenizer(image_start_token="<start>", image_end_token="<end>", image_thumbnail_token="<thumbnail>")
    return config, tf.Lfm2VlProcessor(images, words, template())


def instructblip(decoder=None):
    config = tf.InstructBlipConfig(
        text_config=decoder or text("llama"),
        vision_config=dict(VISION),
        qformer_config=TOWER | {"vocab_size": len(IDS), "encoder_hidden_size": 16},
        num_query_tokens=4,
        image_token_index=IMAGE,
    )
    return config, tf.InstructBlipProcessor(
        tf.BlipImageProcessor(size=SQUARE), tokenizer(image_token=None), tokenizer(), 4
    )


FAMILIES = {
    "LLaVA-1.5": llava,
    "LLaVA-NeXT": llava_next,
    "LLaVA-OneVision": llava_onevision,
    "Idefics3": idefics3,
    "SmolVLM": smolvlm,
    "Qwen2-VL": qwen2_vl,
    "Qwen2.5-VL": qwen2_5_vl,
    "Qwen3-VL": qwen3_vl,
    "Qwen3.5": qwen3_5,
    "InternVL": internvl,
    "Mistral 3": mistral3,
    "Gemma 3": gemma3,
    "Gemma 4": gemma4,
    "PaliGemma": paligemma,
    "LFM2-VL": lfm2_vl,
    "InstructBLIP": instructblip,
}
REFUSED = {
    ("InstructBLIP", "vcd"): "pixel_values",
    ("Qwen3.5", "verify"): "every layer",
    ("LFM2-VL", "verify"): "every layer",
}


def build(family="LLaVA-1.5", seed=0):
    """A model of the caller's own, and the shared processor."""
    model, processor = _built(family, seed)
    return copy.deepcopy(model).to(DEVICE), processor


@cache
def _built(family, seed):
    config, processor = FAMILIES[family]()
    torch.manual_seed(seed)
    attention = "eager" if family == "PaliGemma" else None  # sdpa cannot soft-cap
    model = tf.AutoModelForImageTextToText.from_config(config, attn_implementation=attention).eval()
    for name, weight in model.named_parameters():
        if "project" in name and weight.ndim == 2:  # some start at zero, which would hide the image
            torch.nn.init.normal_(weight, std=0.25)
    model.get_output_embeddings().weight.data[NEVER_SAID] *= 0.1
    for each in (model, getattr(model, "language_model", model)):
        each.generation_config = tf.GenerationConfig(
            pad_token_id=0, bos_token_id=1, eos_token_id=2, suppress_tokens=NEVER_SAID
        )
    return model, processor


NEVER_SAID = [IDS[token] for token in ("<pad>", "<s>", "</s>", "<unk>", *SPECIALS)]


def photo(seed=0, size=(32, 24)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8))
