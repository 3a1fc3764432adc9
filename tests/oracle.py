"""What transformers says a model computes, and small random checkpoints to ask it about."""

import functools
from pathlib import Path

import torch
import transformers

from workers.loading.hub import fetch_weights, pin

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILGPT2 = "distilbert/distilgpt2"

_NO_SPECIAL_TOKENS = {"bos_token_id": None, "eos_token_id": None}
_LLAMA = {
    "vocab_size": 211,
    "hidden_size": 48,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
}
_GPT2 = {"vocab_size": 211, "n_embd": 48, "n_layer": 2, "n_head": 4, "n_positions": 256}


@functools.cache
def model_folder(name):
    """Return the folder of a hub model, downloading it if need be. A folder stands for itself."""
    return fetch_weights(pin(str(name)))


def logprobs(name_or_folder, tokens):
    """Return a float32 array [len(tokens), vocabulary]. Row i is for the token that follows `tokens[i]`."""
    folder = model_folder(name_or_folder)
    model = _load(folder, (folder / "config.json").stat().st_mtime_ns)
    with torch.inference_mode():
        return model(torch.tensor([list(tokens)]), use_cache=False).logits[0].log_softmax(-1).numpy()


def save_random_llama(folder, **config):
    """Save a small Llama and return its folder. `config` overrides `LlamaConfig`; its `dtype` is what is stored."""
    return _save(folder, transformers.LlamaConfig(**_LLAMA | _NO_SPECIAL_TOKENS | config))


def save_random_gpt2(folder, **config):
    """Save a small GPT-2 and return its folder. `config` overrides `GPT2Config`; its `dtype` is what is stored."""
    return _save(folder, transformers.GPT2Config(**_GPT2 | _NO_SPECIAL_TOKENS | config))


@functools.lru_cache(maxsize=3)
def _load(folder, saved_at):
    """`saved_at` keeps a folder that is saved again from being answered by its old model."""
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def _save(folder, config):
    """transformers starts from zero biases, unit norms and near-even attention, all of which would hide mistakes."""
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim == 2:
                parameter.copy_(noise * 1.5 / config.hidden_size**0.5)
            else:
                parameter.copy_(noise * 0.2 + name.endswith(".weight"))
    model.save_pretrained(folder)
    return Path(folder)
