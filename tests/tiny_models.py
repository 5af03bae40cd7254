"""Tiny randomly initialized models with a word-level tokenizer."""

import copy

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SPECIAL_TOKENS = ["<pad>", "<eos>", "<unk>", "<bos>"]
VISION_TOKENS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
VOCABULARY = [*SPECIAL_TOKENS, *VISION_TOKENS, "system", "user", "assistant", *(f"w{index}" for index in range(53))]
WORDS = VOCABULARY[11:]
EOS_ID = 1
BOS_ID = 3
IMAGE_ID = 4
CHAT_TEMPLATE = (
    "<bos>{% for m in messages %} {{ m.role }} {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' "
    "else part.text }}{% endfor %}{% endif %} <eos>{% endfor %}{% if add_generation_prompt %} assistant{% endif %}"
)
TOKEN_IDS = {"vocab_size": len(VOCABULARY), "pad_token_id": 0, "eos_token_id": EOS_ID, "bos_token_id": BOS_ID}
DECODER = TOKEN_IDS | {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 1024,
    "initializer_range": 0.08,
}
SLIDING_WINDOW = {"head_dim": 32, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
QWEN_VL = {
    "text_config": DECODER | {"rope_parameters": MROPE},
    "image_token_id": IMAGE_ID,
    "video_token_id": 5,
    "vision_start_token_id": 6,
    "vision_end_token_id": 7,
}
TOWER = {"depth": 2, "hidden_size": 64, "intermediate_size": 128, "num_heads": 2, "out_hidden_size": 64}
QWEN3_TOWER = TOWER | {"patch_size": 14, "num_position_embeddings": 16}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
DELTA_NET = DECODER | {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
DELTA_NET_EXPERTS = EXPERTS | {"shared_expert_intermediate_size": 32}
QWEN3_5_TEXT = DELTA_NET | {"rope_parameters": MROPE | {"partial_rotary_factor": 1.0}}
GEMMA_TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
GEMMA4_TEXT = DECODER | SLIDING_WINDOW | {"global_head_dim": 32, "final_logit_softcapping": 2.0}
ARCHITECTURES = {
    "qwen3": DECODER | {"head_dim": 32, "tie_word_embeddings": True},
    "llama": DECODER | {"num_key_value_heads": 2},
    "mistral": DECODER | {"sliding_window": 5},
    "gemma2": DECODER | SLIDING_WINDOW | {"final_logit_softcapping": 2.0, "query_pre_attn_scalar": 32},
    "gpt2": TOKEN_IDS | {"n_embd": 64, "n_layer": 2, "n_head": 2, "initializer_range": 0.08},
    "qwen3_moe": DECODER | EXPERTS | {"head_dim": 32},
    "granite": DECODER | {"logits_scaling": 2.0},
    "cohere": DECODER | {"logit_scale": 0.5},
    "qwen3_5_text": QWEN3_5_TEXT | {"linear_num_value_heads": 2},
    "qwen3_5_moe_text": QWEN3_5_TEXT | DELTA_NET_EXPERTS,
    "qwen3_next": DELTA_NET | DELTA_NET_EXPERTS,
    "bloom": TOKEN_IDS | {"hidden_size": 64, "n_layer": 2, "n_head": 2},
    "lfm2": DECODER | {"layer_types": ["conv", "full_attention"]},
    "qwen2_vl": QWEN_VL | {"vision_config": {"depth": 2, "embed_dim": 64, "hidden_size": 64, "num_heads": 2}},
    "qwen2_5_vl": QWEN_VL | {"vision_config": TOWER | {"fullatt_block_indexes": [1], "window_size": 56}},
    "qwen3_vl": QWEN_VL
    | {"text_config": QWEN_VL["text_config"] | {"head_dim": 32}}
    | {"vision_config": QWEN3_TOWER | {"deepstack_visual_indexes": [0]}},
    "qwen3_5": QWEN_VL | {"text_config": QWEN3_5_TEXT, "vision_config": QWEN3_TOWER},
    "qwen3_5_moe": QWEN_VL | {"text_config": QWEN3_5_TEXT | DELTA_NET_EXPERTS, "vision_config": QWEN3_TOWER},
    "gemma3": {
        "text_config": DECODER | SLIDING_WINDOW | {"query_pre_attn_scalar": 32},
        "vision_config": GEMMA_TOWER | {"image_size": 56, "patch_size": 14, "vision_use_head": False},
        "mm_tokens_per_image": 4,
        "image_token_index": IMAGE_ID,
        "boi_token_index": 6,
        "eoi_token_index": 7,
    },
    "gemma4": {
        "text_config": GEMMA4_TEXT | {"vocab_size_per_layer_input": len(VOCABULARY), "hidden_size_per_layer_input": 8},
        "vision_config": GEMMA_TOWER
        | {"num_key_value_heads": 2, "head_dim": 16, "pooling_kernel_size": 2, "position_embedding_size": 64},
        "image_token_id": IMAGE_ID,
        "video_token_id": 5,
        "boi_token_id": 6,
        "eoi_token_id": 7,
    },
}
VISION_ARCHITECTURES = [name for name in ARCHITECTURES if "vision_config" in ARCHITECTURES[name]]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def create_tokenizer(**options):
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(VOCABULARY)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", BOS_ID)])
    backend.decoder = decoders.WordPiece(cleanup=False)
    named_tokens = dict(zip(["pad_token", "eos_token", "unk_token", "bos_token"], SPECIAL_TOKENS, strict=True))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=CHAT_TEMPLATE,
        extra_special_tokens=VISION_TOKENS,
        **named_tokens,
        **options,
    )


def create_processor(model_config):
    tokenizer = create_tokenizer()
    if model_config.model_type.startswith("qwen3_5"):  # it is loaded as a BPE tokenizer, which matches added tokens
        tokenizer.add_tokens(VOCABULARY[8:])
    if not hasattr(model_config, "vision_config"):
        return tokenizer
    processor_class = transformers.PROCESSOR_MAPPING[type(model_config)]
    if model_config.model_type.startswith("qwen"):
        image_processor = transformers.Qwen2VLImageProcessor(size={"shortest_edge": 28 * 28, "longest_edge": 112 * 112})
        video_processor = transformers.Qwen2VLVideoProcessor()
        return processor_class(image_processor, tokenizer, video_processor, chat_template=CHAT_TEMPLATE)
    image_token, _, start_token, end_token = VISION_TOKENS
    audio_tokens = dict.fromkeys(["audio_token", "boa_token", "eoa_token"], "<unk>")  # required by Gemma 4
    tokenizer = create_tokenizer(image_token=image_token, boi_token=start_token, eoi_token=end_token, **audio_tokens)
    placeholder = start_token if model_config.model_type == "gemma3" else image_token
    template = CHAT_TEMPLATE.replace(start_token + image_token + end_token, placeholder)
    if model_config.model_type == "gemma3":
        image_processor = transformers.Gemma3ImageProcessor(size={"height": 56, "width": 56})
        return processor_class(image_processor, tokenizer, template, image_seq_length=4)
    image_processor = transformers.Gemma4ImageProcessor(max_soft_tokens=70, pooling_kernel_size=2)
    audio_processor = transformers.Gemma4AudioFeatureExtractor()
    return processor_class(audio_processor, image_processor, tokenizer, transformers.Gemma4VideoProcessor(), template)


def get_auto_class(model_config):
    is_vision_model = hasattr(model_config, "vision_config")
    return transformers.AutoModelForImageTextToText if is_vision_model else transformers.AutoModelForCausalLM


def write_model(architecture, directory, seed=0, **overrides):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(architecture, **copy.deepcopy(ARCHITECTURES[architecture]) | overrides)
    model = get_auto_class(config).from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # with the default decay, a prompt's recurrent state has almost no effect
            torch.nn.init.constant_(parameter, -3)
        elif name.endswith("mm_input_projection_weight"):  # Gemma 3 initializes it to zero, which ignores images
            torch.nn.init.normal_(parameter, std=0.08)
    model.save_pretrained(directory)
    create_processor(config).save_pretrained(directory)
    return str(directory)


def load_model(directory, **options):
    return get_auto_class(transformers.AutoConfig.from_pretrained(directory)).from_pretrained(directory, **options)
