"""The fused operations that a model is written against, once for each kind of device."""

BACKENDS = {
    "reference": "lockstep.workers.backends.reference.backend:ReferenceBackend",
    "cpu": "lockstep.workers.backends.cpu.backend:CpuBackend",
    "cuda": "lockstep.workers.backends.cuda.backend:CudaBackend",
}
"""Named rather than imported, as each brings a large library that the others do not need."""

HARNESSES = {
    "reference": "lockstep.workers.backends.reference.harness:ReferenceHarness",
    "cpu": "lockstep.workers.backends.cpu.harness:CpuHarness",
    "cuda": "lockstep.workers.backends.cuda.harness:CudaHarness",
}
