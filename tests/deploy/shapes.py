"""Configs to plan for. None has weights."""

LLAMA_70B = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
MIDDLING = LLAMA_70B | {"vocab_size": 3000, "hidden_size": 512, "intermediate_size": 1400, "num_hidden_layers": 2}
MIDDLING |= {"num_attention_heads": 8, "num_key_value_heads": 2, "max_position_embeddings": 256}
SMALL_WITH_LARGE_HEAD = MIDDLING | {"vocab_size": 24000, "num_hidden_layers": 12, "num_key_value_heads": 8}

MIXTURE = {
    "model_type": "deepseek_v3",
    "dtype": "bfloat16",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "first_k_dense_replace": 3,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "max_position_embeddings": 163840,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
"""The sizes of DeepSeek-V3."""
GLM_5 = MIXTURE | {"model_type": "glm_moe_dsa", "num_hidden_layers": 12}
GLM_5 |= {"indexer_types": ["full", "shared", "shared"] * 4}
