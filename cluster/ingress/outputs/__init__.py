"""From the engine's tokens to the stream of `Delta`s that every API reads."""
