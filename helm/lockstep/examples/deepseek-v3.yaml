# DeepSeek-V3 in its own FP8, as two pipeline stages on two nodes of eight GPUs with 80 GB or more each.
# All-reduces stay within a node, and a token's hidden state crosses the network once. To see the sums:
#   lockstep plan deepseek-ai/DeepSeek-V3 --nodes 2 --gpus-per-node 8 --gpu-memory 80GB
settings:
  model: deepseek-ai/DeepSeek-V3
  served-model-name: deepseek-v3
  device: cuda
  tensor-parallel-size: 8
  pipeline-parallel-size: 2
  enable-expert-parallel: true
  # A new pod downloads its half of the checkpoint, which has about 690 GB.
  load-timeout: 14400

maxRanksPerPod: 8

# kubectl create secret generic lockstep-keys --from-literal=api-key=...
secrets:
  apiKey:
    existingSecret: lockstep-keys

# A disk for each pod, from the default storage class. It has room for both stages, as a pod may come to hold either.
# To keep the download when a pod is replaced, set createClaim instead, with a class that offers ReadWriteMany.
modelCache:
  claimPerPod: true
  size: 800Gi

sharedMemory:
  size: 16Gi

resources:
  requests:
    cpu: 32
    memory: 256Gi

tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

podDisruptionBudget:
  enabled: true
