"""The check of a back end's kernels against their PyTorch definitions, which a rank runs before it loads its shard."""
