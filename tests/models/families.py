"""A tiny random model of each family, with every window, chunk and threshold shorter than the tests' sequences."""

import torch
import transformers

from tests import makers

WINDOW = {"sliding_window": 9}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
ROUTED = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
}
DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 4,
    "long_factor": [3.0] * 4,
    "original_max_position_embeddings": 20,
}

ON_THE_TREE = {
    "qwen3_5_text": DELTA | MROPE,
    "qwen3_next": DELTA | EXPERTS | {"shared_expert_intermediate_size": 16},
    "gemma4_text": WINDOW
    | {
        "num_hidden_layers": 4,
        "layer_types": MIXED["layer_types"] * 2,
        "global_head_dim": 16,
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": makers.VOCABULARY,
        "hidden_size_per_layer_input": 8,
    },
    "gpt_oss": MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": EXPERTS | WINDOW | {"use_sliding_window": True},
    "mistral": WINDOW,
    "deepseek_v3": ROUTED
    | {
        "num_key_value_heads": 4,
        "q_lora_rank": 8,
        "kv_lora_rank": 8,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 4,
    },
    "qwen2": WINDOW | {"use_sliding_window": True, "max_window_layers": 1},
    "qwen3": WINDOW | {"use_sliding_window": True, "max_window_layers": 1},
    "qwen3_5_moe_text": DELTA | MROPE | EXPERTS | {"shared_expert_intermediate_size": 16},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 16},
    "llama": WINDOW,  # which it ignores
    **dict.fromkeys(["gemma3_text", "olmo3", "cohere2", "ministral"], MIXED),
    **dict.fromkeys(["phi3", "starcoder2"], WINDOW),
    **{name: {} for name in ("gemma", "glm4", "phi", "olmo", "olmo2", "granite", "cohere", "gpt_neox")},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "smollm3": MIXED | {"use_sliding_window": True, "no_rope_layers": [0, 1]},
    "mixtral": WINDOW | {"num_local_experts": 4},
    "olmoe": EXPERTS,
    "glm4_moe": ROUTED,
}
UNSHARED = {
    "llama4_text": {
        "floor_scale": 8,
        "attention_chunk_size": 16,
        "no_rope_layers": [1, 0],
        "num_local_experts": 2,
        "intermediate_size_mlp": 16,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "gemma2": WINDOW | {"attn_logit_softcapping": 0.1},
    "phi3": {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 20, "max_position_embeddings": 80},
    "mamba": {"state_size": 4},
    "bloom": {},
    "opt": {"word_embed_proj_dim": 16, "ffn_dim": 16, "dropout": 0.0},
    "bart": {
        "is_decoder": True,
        "decoder_layers": 1,
        "decoder_attention_heads": 4,
        "decoder_ffn_dim": 16,
        "dropout": 0.0,
    },
}
_SEEING = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
_VIT = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
}
VISION = {
    "qwen3_5": ("qwen3_5_text", DELTA | MROPE, _SEEING),
    "qwen2_vl": ("qwen2_vl_text", MROPE, {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2}),
    "qwen2_5_vl": ("qwen2_5_vl_text", MROPE | MIXED | {"use_sliding_window": True}, _SEEING),
    "qwen3_vl": ("qwen3_vl_text", MROPE, _SEEING | {"deepstack_visual_indexes": [0]}),
    "gemma3": ("gemma3_text", MIXED, _VIT),
    "gemma4": ("gemma4_text", ON_THE_TREE["gemma4_text"], _VIT),
    "mistral3": ("mistral", WINDOW, _VIT | {"model_type": "pixtral"}),
    "llama4": (
        "llama4_text",
        UNSHARED["llama4_text"],
        _VIT | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    ),
}


def save(folder, family, changes):
    """Returns the stock model, which transformers has loaded back."""
    torch.manual_seed(0)
    if family in VISION:
        text, changes, vision = VISION[family]
        parts = {"text_config": makers.config(text, pad_token_id=0, **changes).to_dict(), "vision_config": vision}
        config, kind = transformers.AutoConfig.for_model(family, **parts), transformers.AutoModelForImageTextToText
    else:
        config, kind = makers.config(family, pad_token_id=0, **changes), transformers.AutoModelForCausalLM
    model = kind.from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # so that the state lasts from one chain to the next
            weight.data.uniform_(-4, -1)
    model.save_pretrained(folder)
    makers.tokenizer().save_pretrained(folder)
    return kind.from_pretrained(folder, attn_implementation="eager")
