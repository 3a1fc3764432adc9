"""Weights in 4 and 8 bits: what checkpoints declare, how they are packed, and quantizing at load."""
