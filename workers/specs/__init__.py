"""What a model is, read from its config: its layers, its weights, and how they shard."""
