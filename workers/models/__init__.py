"""What a model is, and the one decoder that every family runs as."""
