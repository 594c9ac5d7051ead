"""Tiny random checkpoints, laid out as the published ones are."""

import json
from functools import partial

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

# So that common words are one token each. Any other text is spelt in bytes.
WORDS = """A a the The red green blue yellow white black square circle triangle ball box shape moves
moving is goes left right up down to on across over and man woman dog User Assistant You are
provided following series of frames from video Frame Describe in one short sentence"""

SMOLVLM_TEMPLATE = (
    "<|im_start|>{% for message in messages %}{{ message.role | capitalize }}:"
    "{% if message.content[0].type != 'image' %} {% endif %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<' ~ part.type ~ '>' }}{% endfor %}"
    "<end_of_utterance>{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)


def build_byte_tokenizer(specials, **roles):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=specials,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([" " + " ".join(WORDS.split())], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **roles)


def tiny_smolvlm(directory, seed=0):
    """Write a SmolVLM2 of two layers and width 32 into `folder`, and return the folder."""
    end = "<end_of_utterance>"
    specials = [
        "<pad>",
        "<|im_start|>",
        "<fake_token_around_image>",
        "<global-img>",
        "<image>",
        end,
    ]
    tokenizer = build_byte_tokenizer(specials, eos_token=end, pad_token="<pad>")
    config = transformers.SmolVLMConfig(
        vision_config={
            "hidden_size": 16,
            "intermediate_size": 32,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "image_size": 512,
            "patch_size": 32,
            "initializer_range": 0.2,
        },
        text_config={
            "model_type": "llama",
            "vocab_size": len(tokenizer),
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 8,
            "max_position_embeddings": 8192,
            "initializer_range": 0.2,
        },
        scale_factor=4,
        image_token_id=specials.index("<image>"),
        pad_token_id=0,
        tie_word_embeddings=False,
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        model = transformers.SmolVLMForConditionalGeneration(config)
    model.lm_head.weight.data *= 3  # lets an adapter alone reach a probability near 1
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    files = {
        "chat_template.json": {"chat_template": SMOLVLM_TEMPLATE},
        "processor_config.json": {"processor_class": "SmolVLMProcessor", "image_seq_len": 16},
        "preprocessor_config.json": {
            "processor_class": "SmolVLMProcessor",
            "image_processor_type": "SmolVLMImageProcessor",
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
            "size": {"longest_edge": 512},
            "max_image_size": {"longest_edge": 512},
            "video_sampling": {"fps": 1, "max_frames": 64, "video_size": {"longest_edge": 512}},
        },
    }
    for name, content in files.items():
        (directory / name).write_text(json.dumps(content))
    return directory


TEXT_CONFIG = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
VISION_CONFIG = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.2,
}
# As in Qwen3.5: reasoning starts unless `enable_thinking` is false.
THINKING_PREFIX = "<think>{{ '\\n' }}{% if enable_thinking is false %}{{ '\\n' }}</think>{{ '\\n\\n' }}{% endif %}"


def build_template(image, video, start="<|im_start|>", end="<|im_end|>", reply_prefix=""):
    return (
        "{{ bos_token or '' }}{% for message in messages %}"
        + start
        + "{{ message.role }}{{ '\\n' }}{% for part in message.content %}"
        f"{{{{ {{'image': '{image}', 'video': '{video}'}}.get(part.type, part.text) }}}}"
        "{% endfor %}" + end + "{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}"
        + start
        + "assistant{{ '\\n' }}"
        + reply_prefix
        + "{% endif %}"
    )


def build_chatml_tokenizer(media_tokens, **roles):
    """`media_tokens` have the ids 3, 4 and so on."""
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *media_tokens]
    return build_byte_tokenizer(specials, eos_token=specials[2], pad_token=specials[0], **roles)


def save_checkpoint(directory, config, processor):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(config)
        for name, weight in model.named_parameters():
            if name.endswith("mm_input_projection_weight"):  # Gemma 3 initialises it to zero
                weight.data.normal_(std=0.2)
        model.lm_head.weight.data.normal_(std=0.6)  # lets an adapter reach a probability near 1
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return directory


def tiny_qwen(directory, family="Qwen2VL", reply_prefix=THINKING_PREFIX):
    """Write a Qwen2VL, Qwen3VL or Qwen3_5 of two layers and width 32, and return `directory`."""
    start, end, image, video = media_tokens = [
        f"<|{name}|>" for name in ("vision_start", "vision_end", "image_pad", "video_pad")
    ]
    tokenizer = build_chatml_tokenizer(media_tokens)
    tokenizer.add_tokens(["<think>", "</think>"])
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "partial_rotary_factor": 1.0}
    text = TEXT_CONFIG | {"vocab_size": len(tokenizer), "rope_parameters": rope, "head_dim": 16}
    vision = {"depth": 1, "num_heads": 2, "patch_size": 14, "initializer_range": 0.2}
    if family == "Qwen2VL":
        vision |= {"embed_dim": 16, "hidden_size": 32}
    else:
        vision |= {"hidden_size": 16, "intermediate_size": 32, "out_hidden_size": 32}
        vision |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    if family == "Qwen3_5":
        text["layer_types"] = ["linear_attention", "full_attention"]
        text |= {f"linear_{part}_head_dim": 16 for part in ("key", "value")}
        text |= {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
    config = getattr(transformers, f"{family}Config")(
        vision_config=vision,
        text_config=text,
        vision_start_token_id=3,
        vision_end_token_id=4,
        image_token_id=5,
        video_token_id=6,
    )
    prefix = family.replace("3_5", "3VL")
    size = {"shortest_edge": 56 * 56, "longest_edge": 224 * 224}
    processor = getattr(transformers, f"{prefix}Processor")(
        image_processor=transformers.Qwen2VLImageProcessor(size=size),
        video_processor=getattr(transformers, f"{prefix}VideoProcessor")(patch_size=14, size=size),
        tokenizer=tokenizer,
        chat_template=build_template(
            start + image + end, start + video + end, reply_prefix=reply_prefix
        ),
    )
    return save_checkpoint(directory, config, processor)


def tiny_gemma4(directory):
    """As in the E2B model, layers have their own inputs, and the last ones reuse keys and values."""
    roles = {"boi": "<|image>", "eoi": "<image|>", "image": "<|image|>", "audio": "<|audio|>"}
    roles = {f"{role}_token": token for role, token in roles.items()}
    specials = ["<pad>", "<bos>", "<eos>", *roles.values(), "<|video|>", "<|turn>", "<turn|>"]
    tokenizer = build_byte_tokenizer(
        [*specials, "<|channel>", "<channel|>"],
        pad_token="<pad>",
        bos_token="<bos>",
        eos_token="<eos>",
        extra_special_tokens=roles | {"boa_token": "<|audio>", "eoa_token": "<audio|>"},
    )
    text = TEXT_CONFIG | {
        "vocab_size": len(tokenizer),
        "vocab_size_per_layer_input": len(tokenizer),
        "hidden_size_per_layer_input": 8,
        "head_dim": 16,
        "global_head_dim": 16,
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "full_attention", "full_attention"],
        "num_kv_shared_layers": 1,
        "sliding_window": 32,
        "eos_token_id": [2, specials.index("<turn|>")],
        "use_bidirectional_attention": "vision",
    }
    vision = {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 4}
    config = transformers.Gemma4Config(
        text_config=text,
        vision_config=VISION_CONFIG | vision | {"position_embedding_size": 64},
        boi_token_id=3,
        eoi_token_id=4,
        image_token_id=5,
        audio_token_id=6,
        video_token_id=7,
        tie_word_embeddings=False,
    )
    processor = transformers.Gemma4Processor(
        feature_extractor=transformers.Gemma4AudioFeatureExtractor(),
        image_processor=transformers.Gemma4ImageProcessor(patch_size=4),
        video_processor=transformers.Gemma4VideoProcessor(patch_size=4),
        tokenizer=tokenizer,
        chat_template=build_template("<|image|>", "<|video|>", "<|turn>", "<turn|>"),
    )
    return save_checkpoint(directory, config, processor)


def tiny_gemma3(directory):
    """Its processor takes no video, and is configured to tile wide images."""
    roles = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<image_soft_token>"}
    tokenizer = build_chatml_tokenizer(roles.values(), extra_special_tokens=roles)
    config = transformers.Gemma3Config(
        text_config=TEXT_CONFIG | {"vocab_size": len(tokenizer), "head_dim": 16},
        vision_config=VISION_CONFIG | {"image_size": 32, "patch_size": 8},
        mm_tokens_per_image=4,
        boi_token_index=3,
        eoi_token_index=4,
        image_token_index=5,
        tie_word_embeddings=False,
    )
    processor = transformers.Gemma3Processor(
        image_processor=transformers.Gemma3ImageProcessor(
            size={"height": 32, "width": 32}, do_pan_and_scan=True
        ),
        tokenizer=tokenizer,
        image_seq_length=4,
        chat_template=build_template("<boi>", ""),
    )
    return save_checkpoint(directory, config, processor)


def tiny_internvl(directory, video_token="<video>"):
    """With an empty `video_token`, its chat template takes only images."""
    roles = {"start_image": "<img>", "end_image": "</img>", "context_image": "<IMG_CONTEXT>"}
    roles = {f"{role}_token": token for role, token in (roles | {"video": "<video>"}).items()}
    tokenizer = build_chatml_tokenizer(roles.values(), extra_special_tokens=roles)
    config = transformers.InternVLConfig(
        text_config=TEXT_CONFIG | {"model_type": "qwen2", "vocab_size": len(tokenizer)},
        vision_config=VISION_CONFIG | {"image_size": 32, "patch_size": 8},
        image_token_id=5,
        image_seq_length=4,
        tie_word_embeddings=False,
    )
    processor = transformers.InternVLProcessor(
        image_processor=transformers.GotOcr2ImageProcessor(size={"height": 32, "width": 32}),
        video_processor=transformers.InternVLVideoProcessor(),
        tokenizer=tokenizer,
        image_seq_length=4,
        chat_template=build_template("<IMG_CONTEXT>", video_token),
    )
    return save_checkpoint(directory, config, processor)


def tiny_llava_onevision(directory):
    tokenizer, size = build_chatml_tokenizer(["<image>", "<video>"]), {"height": 32, "width": 32}
    vision = {"model_type": "siglip_vision_model", "image_size": 32, "patch_size": 8}
    config = transformers.LlavaOnevisionConfig(
        text_config=TEXT_CONFIG | {"model_type": "qwen2", "vocab_size": len(tokenizer)},
        vision_config=VISION_CONFIG | vision | {"vision_use_head": False},
        image_token_index=3,
        video_token_index=4,
    )
    processor = transformers.LlavaOnevisionProcessor(
        image_processor=transformers.LlavaOnevisionImageProcessor(size=size),
        video_processor=transformers.LlavaOnevisionVideoProcessor(size=size),
        tokenizer=tokenizer,
        num_image_tokens=16,
        vision_feature_select_strategy="full",
        chat_template=build_template("<image>", "<video>"),
    )
    return save_checkpoint(directory, config, processor)


FAMILIES = {
    "qwen2_vl": tiny_qwen,
    "qwen3_vl": partial(tiny_qwen, family="Qwen3VL"),
    "qwen3_5": partial(tiny_qwen, family="Qwen3_5"),
    "gemma3": tiny_gemma3,
    "gemma4": tiny_gemma4,
    "internvl": tiny_internvl,
    "llava_onevision": tiny_llava_onevision,
    "smolvlm": tiny_smolvlm,
}
