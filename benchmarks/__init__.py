"""Measurements of speed, memory and recovery. Run each with `python -m benchmarks.NAME`."""
