"""One rank of a model: its shard of the weights, its KV cache, its kernels and its collectives."""
