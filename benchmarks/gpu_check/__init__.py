"""Every GPU check and timing in one run: `python -m benchmarks.gpu_check`. See docs/gpu.md.

It needs torch, Triton and transformers, and no Ray, pydantic, network or model files.
"""
