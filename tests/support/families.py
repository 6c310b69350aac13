"""Small random models of each family, with its options away from their defaults."""

import copy

import torch

from support.models import random_tensor
from treadle.text.tokenizer import load_tokenizer

SLIDING, FULL = "sliding_attention", "full_attention"
ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 32}
ODD_YARN = YARN | {"beta_fast": 3.0, "beta_slow": 0.5, "attention_factor": 1.3}
LINEAR = {"rope_type": "linear", "factor": 3.0}
_BASE = {
    "vocab_size": 272,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "rms_norm_eps": 1e-3,
    "rope_theta": 300.0,
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 256),
}
_BIASES = {"attention_bias": True, "mlp_bias": True}
_MIXED = {"sliding_window": 7, "layer_types": [FULL, SLIDING, SLIDING]}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 7}
_GEMMA2 = _GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 4.0}
_GEMMA3 = _GEMMA | {"rope_local_base_freq": 50.0, "rope_scaling": LINEAR}
_ODD_GEMMA = _MIXED | {"query_pre_attn_scalar": 11, "attention_bias": True}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.4,
    "logits_scaling": 0.7,
}
_PHI3 = {
    "partial_rotary_factor": 0.75,
    ORIGINAL: 32,
    "rope_scaling": {
        "type": "longrope",
        "short_factor": [1.0, 1.1, 1.3, 1.4, 1.6, 2.0],
        "long_factor": [1.2, 1.5, 2.0, 3.0, 4.0, 6.0],
    },
}
_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 3}
_QWEN3_MOE = _EXPERTS | {"moe_intermediate_size": 32, "head_dim": 32, "rope_scaling": YARN}
_GPT_OSS = _EXPERTS | {"head_dim": 32, "sliding_window": 7, "rope_scaling": YARN}


def _olmo3_ropes(sliding_theta, scaling):
    sliding = {"rope_type": "default", "rope_theta": sliding_theta}
    return {"rope_parameters": {SLIDING: sliding, FULL: scaling | {"rope_theta": 300.0}}}


# A case's name begins with its model type.
CASES = {
    "llama": _BIASES
    | {"rope_scaling": ODD_YARN | {"truncate": False}, "hidden_act": "gelu_pytorch_tanh"},
    "mistral": {"sliding_window": 7, "rope_scaling": LINEAR, "head_dim": 8},
    "qwen2": {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    "qwen3": _MIXED | {"use_sliding_window": True, "head_dim": 8, "rope_scaling": YARN},
    "gemma2": _GEMMA2 | _ODD_GEMMA | {"tie_word_embeddings": False, "rope_scaling": LINEAR},
    "gemma3_text": _GEMMA3 | _ODD_GEMMA | {"final_logit_softcapping": 4.0},
    "olmo2": {"attention_bias": True, "tie_word_embeddings": True, "rope_scaling": YARN},
    "olmo3": _MIXED | _olmo3_ropes(50.0, ODD_YARN) | {"attention_bias": True},
    "smollm3": _BIASES | _MIXED | {"use_sliding_window": True, "no_rope_layers": [0, 1, 0]},
    "granite": _BIASES | _GRANITE | {"tie_word_embeddings": True},
    "phi3": _PHI3 | {"sliding_window": 7},
    "phi3 short": _PHI3 | {ORIGINAL: 64},
    "mixtral": _EXPERTS | {"sliding_window": 7, "head_dim": 8, "tie_word_embeddings": True},
    "qwen3_moe": _QWEN3_MOE
    | {"attention_bias": True, "use_sliding_window": True, "sliding_window": 7}
    | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    "olmoe": _EXPERTS | {"clip_qkv": 1.5, "norm_topk_prob": True, "attention_bias": True},
    "granitemoe": _EXPERTS | _GRANITE | {"attention_bias": True, "tie_word_embeddings": True},
    "gpt_oss": _GPT_OSS
    | _MIXED
    | {"swiglu_limit": 1.5, "swiglu_alpha": 1.2, "rope_scaling": ODD_YARN | {"truncate": False}},
}
# The same, as far as llama.cpp goes.
GGUF_CASES = {
    "llama": _BIASES | {"rope_scaling": YARN},
    "mistral": {"sliding_window": 64, "rope_scaling": LINEAR},
    "qwen2": {"rope_scaling": YARN},
    "qwen3": {"head_dim": 32, "rope_scaling": YARN},
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA3 | {"num_hidden_layers": 7},
    "gemma3_text yarn": _GEMMA3 | {"num_hidden_layers": 6, "rope_scaling": YARN},
    "olmo2": {"tie_word_embeddings": True},
    "olmo3": _olmo3_ropes(300.0, YARN) | {"sliding_window": 7, "num_hidden_layers": 5},
    "smollm3": {"num_hidden_layers": 5, "rope_scaling": YARN},
    "granite": _BIASES | _GRANITE,
    "phi3": _PHI3,
    "mixtral": _EXPERTS | {"rope_scaling": LINEAR},
    "qwen3_moe": _QWEN3_MOE | {"norm_topk_prob": True},
    "olmoe": _EXPERTS | {"num_key_value_heads": 4, "tie_word_embeddings": True},
    "granitemoe": _EXPERTS | _GRANITE | {"attention_bias": True},
    "gpt_oss": _GPT_OSS,
}


def family_config(name, cases=CASES):
    import transformers

    settings = copy.deepcopy(_BASE | cases[name])
    if "rope_parameters" in settings:
        del settings["rope_theta"]
    return transformers.AutoConfig.for_model(name.split()[0], **settings)


def save_randomized(model, folder):
    torch.manual_seed(0)
    for parameter in model.parameters():
        if parameter.dim() == 3:
            parameter.data = torch.stack([random_tensor(each.shape) for each in parameter])
        else:
            parameter.data = random_tensor(parameter.shape)
    model.save_pretrained(folder)
    load_tokenizer("bytes").save(folder)
    return model.eval()


def write_family(folder, name, cases=CASES):
    """Returns transformers' model. Only its eager attention has Gemma's cap."""
    import transformers

    config = family_config(name, cases)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return save_randomized(model, folder)


def their_model(folder):
    import transformers

    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True
    )
    assert not any(loading.values()), loading
    return model
