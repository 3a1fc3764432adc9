# Llama 3.1 8B on two GPUs of one node, as a plain Deployment behind an Ingress with TLS.
mode: deployment

settings:
  model: meta-llama/Llama-3.1-8B-Instruct
  device: cuda
  tensor-parallel-size: 2
  max-model-len: 32K

# The node has no GPUs for a second pod, so an upgrade stops the old one first.
deployment:
  maxSurge: 0
  maxUnavailable: 1

# kubectl create secret generic lockstep-keys --from-literal=api-key=... --from-literal=hub-token=...
secrets:
  apiKey:
    existingSecret: lockstep-keys
  hubToken:
    existingSecret: lockstep-keys

modelCache:
  createClaim: true
  size: 50Gi
  accessModes: [ReadWriteOnce]

resources:
  requests:
    memory: 24Gi

tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

ingress:
  enabled: true
  className: nginx
  hosts: [llm.example.com]
  tls:
    - secretName: llm-tls
      hosts: [llm.example.com]
