"""The fused operations that a model is written against, once for each kind of device."""

BACKENDS = {
    "reference": "workers.backends.reference.backend:ReferenceBackend",
    "cpu": "workers.backends.cpu.backend:CpuBackend",
    "cuda": "workers.backends.cuda.backend:CudaBackend",
}
"""Named rather than imported, as each brings a large library that the others do not need."""

HARNESSES = {
    "reference": "workers.backends.reference.harness:ReferenceHarness",
    "cpu": "workers.backends.cpu.harness:CpuHarness",
    "cuda": "workers.backends.cuda.harness:CudaHarness",
}
