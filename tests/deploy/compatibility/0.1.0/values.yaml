mode: rayService
suspend: false
fullnameOverride: ''
image:
  repository: lockstep
  tag: ''
  digest: ''
  pullPolicy: IfNotPresent
imagePullSecrets: []
settings:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  device: cpu
  tensor-parallel-size: 1
  data-parallel-size: 1
  placement-timeout: 1800
  load-timeout: 3600
  shutdown-timeout: 120
maxRanksPerPod: 8
gpuResourceName: nvidia.com/gpu
secrets:
  apiKey:
    value: ''
    existingSecret: ''
    existingSecretKey: api-key
  hubToken:
    value: ''
    existingSecret: ''
    existingSecretKey: hub-token
  rayToken:
    value: ''
    existingSecret: ''
modelCache:
  existingClaim: ''
  createClaim: false
  size: 200Gi
  storageClassName: ''
  accessModes:
  - ReadWriteMany
sharedMemory:
  size: 2Gi
haproxy:
  enabled: true
  hardStopAfterSeconds: 3600
rayService:
  rayVersion: 2.61.0
  upgradeStrategy: NewCluster
  gcsFaultToleranceOptions: {}
  head:
    resources:
      requests:
        cpu: 1
        memory: 4Gi
    nodeSelector: {}
    tolerations: []
    affinity: {}
deployment:
  replicas: 1
  maxSurge: 1
  maxUnavailable: 0
resources:
  requests:
    memory: 4Gi
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []
runtimeClassName: ''
priorityClassName: ''
serviceAccountName: ''
podLabels: {}
podAnnotations: {}
env: []
envFrom: []
volumes: []
volumeMounts: []
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  capabilities:
    drop:
    - ALL
service:
  type: ClusterIP
  port: 8000
  annotations: {}
grpc:
  enabled: false
  port: 9000
ingress:
  enabled: false
  className: ''
  hosts: []
  tls: []
  annotations:
    nginx.ingress.kubernetes.io/proxy-buffering: 'off'
    nginx.ingress.kubernetes.io/proxy-read-timeout: '3600'
    nginx.ingress.kubernetes.io/proxy-send-timeout: '3600'
    nginx.ingress.kubernetes.io/proxy-body-size: 32m
networkPolicy:
  enabled: true
  clients: []
  operator:
  - namespaceSelector: {}
    podSelector:
      matchLabels:
        app.kubernetes.io/component: kuberay-operator
podDisruptionBudget:
  enabled: false
  minAvailable: null
podMonitor:
  enabled: false
  interval: 15s
  labels: {}
