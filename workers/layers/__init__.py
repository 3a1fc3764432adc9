"""The kinds of layer. Each is one file that declares its weights, how they shard, its cache and its forward pass."""
