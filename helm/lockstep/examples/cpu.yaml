# A demo that needs no GPU: a small model on two CPU ranks, as a RayService.
settings:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  device: cpu
  tensor-parallel-size: 2
  threads-per-rank: 1
  kv-cache-memory-bytes: 256MiB

sharedMemory:
  size: 512Mi

resources:
  requests:
    cpu: 2
    memory: 3Gi

rayService:
  head:
    resources:
      requests:
        cpu: 500m
        memory: 3Gi
