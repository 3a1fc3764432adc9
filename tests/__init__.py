"""Tests, and the helpers that they share with the benchmarks."""
