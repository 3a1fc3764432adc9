"""Gives torch's flash operator, which has only a CUDA kernel, a CPU form. The call still goes through its real schema.

The form is torch's own CPU attention, with the mask and the demands that FlashAttention-2 documents.
"""

from itertools import pairwise

import torch
from torch.nn import functional


def _attend(query, key, value, query_edges, key_edges, most_queries, most_keys, dropout, causal, debug, **options):
    assert query.dtype == key.dtype == value.dtype and query.itemsize == 2
    assert query.stride(2) == key.stride(2) == value.stride(2) == 1 and query.shape[1] % key.shape[1] == 0
    assert query.shape[2] % 8 == 0 and query.shape[2] <= 256 and (dropout, debug) == (0, False)
    for edges, rows, most in ((query_edges, query, most_queries), (key_edges, key, most_keys)):
        assert edges.dtype == torch.int32 and edges.is_contiguous()
        assert (edges[0], edges[-1], edges.diff().max()) == (0, len(rows), most)
    left, right = options["window_size_left"], 0 if causal else options["window_size_right"]
    results = []
    for queries, keys in zip(pairwise(query_edges.tolist()), pairwise(key_edges.tolist()), strict=True):
        q, k, v = (
            x[slice(*rows)].transpose(0, 1).float() for x, rows in ((query, queries), (key, keys), (value, keys))
        )
        age = torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None] - torch.arange(k.shape[1])
        seen = ((age <= left) | (left < 0)) & ((age >= -right) | (right < 0))
        mixed = functional.scaled_dot_product_attention(q, k, v, seen, scale=options["scale"], enable_gqa=True)
        results.append(mixed.transpose(0, 1))
    return torch.cat(results).to(query.dtype), *(torch.empty(0) for _ in range(4))


_LIBRARY = torch.library.Library("aten", "IMPL")
_LIBRARY.impl("_flash_attention_forward", _attend, "CPU")
