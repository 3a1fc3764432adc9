# Llama 3.1 70B in bfloat16 as one group of eight ranks, on two nodes of four GPUs with 40 GB or more each.
# Every layer's all-reduces cross the network, so the link between the nodes sets the speed.
# On a slow link use tensor-parallel-size: 4 with pipeline-parallel-size: 2, which takes the same pods.
settings:
  model: meta-llama/Llama-3.1-70B-Instruct
  served-model-name: llama-70b
  device: cuda
  tensor-parallel-size: 8
  max-model-len: 32K

maxRanksPerPod: 4

# kubectl create secret generic lockstep-keys --from-literal=api-key=... --from-literal=hub-token=...
secrets:
  apiKey:
    existingSecret: lockstep-keys
  hubToken:
    existingSecret: lockstep-keys

# A disk for each pod, from the default storage class. To download only once, set createClaim instead, with a
# storageClassName that offers ReadWriteMany.
modelCache:
  claimPerPod: true
  size: 200Gi

sharedMemory:
  size: 8Gi

resources:
  requests:
    cpu: 16
    memory: 96Gi

tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

podDisruptionBudget:
  enabled: true
