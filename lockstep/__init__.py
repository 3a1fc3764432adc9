"""Lockstep: a tensor-parallel LLM server on Ray whose streams survive the loss of a rank."""
