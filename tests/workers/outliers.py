"""Small random checkpoints with outliers of the size that published ones have."""

import numpy as np
from safetensors.numpy import load_file, save_file

from lockstep.workers.loading.checkpoint import SINGLE_FILE
from tests import oracle


def edit(model, change):
    tensors = load_file(model / SINGLE_FILE)
    change(tensors)
    save_file(tensors, model / SINGLE_FILE)
    return model


def save_qwen2(folder, **config):
    """As in the first and last layers of Qwen2.5-7B, the keys' bias has a norm of about 900 and the queries' is large.

    Most of it is on pairs that rotate slowly, where it decides no score, so rounding shows instead of saturating.
    """
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "use_sliding_window": False}
    random = np.random.default_rng(0)

    def plant(tensors):
        for layer in range(2):
            keys, queries = (tensors[f"model.layers.{layer}.self_attn.{name}_proj.bias"] for name in "kq")
            slow = [*range(27, 32), *range(59, 64)]
            keys[slow] = random.choice([-1, 1], 10) * random.integers(250, 320, 10)
            queries.reshape(2, 64)[:, slow] = random.choice([-1, 1], (2, 10)) * random.integers(15, 35, (2, 10))
            # A pair that turns far within a context, so that its bias is no constant.
            keys[20], queries[20], queries[84] = 40, 6, -6
            for name in "kq":
                weight = tensors[f"model.layers.{layer}.self_attn.{name}_proj.weight"]
                weight.reshape(-1, 64, 128)[:, slow] *= 0.05

    return edit(oracle.save_random(folder, "qwen2", **sizes, rope_theta=1e6, **config), plant)


def scale_cache(model, factor):
    """Multiply a Llama's keys and values by `factor`, and undo it in the queries and the output.

    The checkpoint gets the KV scales that a calibration would give it.
    """

    def scale(tensors):
        for layer in range(2):
            prefix = f"model.layers.{layer}.self_attn"
            for name, by in {"k": factor, "v": factor, "q": 1 / factor, "o": 1 / factor}.items():
                tensors[f"{prefix}.{name}_proj.weight"] *= by
            tensors |= {f"{prefix}.{name}_scale": np.array(factor * 6 / 448, np.float32) for name in "kv"}

    return edit(model, scale)
