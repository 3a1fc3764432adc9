# rayService: a KubeRay RayService, on any number of nodes.
# deployment: a plain Deployment, each pod a whole server. It needs no operator.
mode: rayService

# Removes every pod, and keeps the release, its Secret and its cache.
suspend: false

fullnameOverride: ""
# For every object and pod.
commonLabels: {}

image:
  # No image is published. Build deploy/Dockerfile and name your own repository here.
  repository: lockstep
  # The default is APPVERSION-DEVICE, such as 0.1.0-cuda.
  tag: ""
  # sha256:..., which outranks the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Any flag of `lockstep serve`, without its dashes. Pods, probes and grace periods follow from those below.
settings:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  # A list in `models` takes its place: [{model: NAME, tensor-parallel-size: 2}, {model: NAME}]. The rest is shared.
  # cpu or cuda.
  device: cpu
  # A group has this many ranks in each of its stages, which pipeline-parallel-size counts.
  tensor-parallel-size: 1
  data-parallel-size: 1
  # The wait for room includes starting a node and pulling the image.
  placement-timeout: 1800
  load-timeout: 3600
  shutdown-timeout: 120

# The GPUs of one node. A larger group is split evenly over the fewest pods that hold its stages whole.
maxRanksPerPod: 8
gpuResourceName: nvidia.com/gpu

# For each, give a `value` or name an `existingSecret`.
secrets:
  # One API key, whose name is "default". With no key here or in apiKeys, requests need none. An upgrade that drops
  # the last is refused, unless settings.allow-keyless is true.
  apiKey:
    value: ""
    existingSecret: ""
    existingSecretKey: api-key
  # Any number of API keys, by the names that logs and metrics show. They change without a restart.
  apiKeys:
    # {alice: KEY, search-team: KEY}
    values: {}
    # Every entry of this Secret is a key.
    existingSecret: ""
    # The entry that the PodMonitor uses.
    existingSecretKey: ""
  # For gated and private models.
  hubToken:
    value: ""
    existingSecret: ""
    existingSecretKey: hub-token
  # Without one, each Ray cluster gets a random token. An existing Secret must hold it as auth_token.
  rayToken:
    value: ""
    existingSecret: ""

# Downloads and compiled kernels, at /cache. With no claim, they go on the node's disk.
modelCache:
  # One claim for all pods, so that a new pod need not download the model again.
  existingClaim: ""
  createClaim: false
  # The claim that the chart creates outlives `helm uninstall`, and the next install of this release uses it.
  keep: true
  # Instead, a ReadWriteOnce claim for each pod that holds ranks, which ends with the pod. Any class will do.
  claimPerPod: false
  size: 200Gi
  storageClassName: ""
  # For createClaim. Every pod mounts it, and an upgrade runs old and new pods together. Most clusters' default class
  # has no ReadWriteMany.
  accessModes: [ReadWriteMany]

# /dev/shm, for the collectives and Ray's object store. What is used of it counts as the pod's memory.
sharedMemory:
  size: 2Gi

# Serve's HAProxy mode, in which a streamed chunk costs a tenth of the CPU.
haproxy:
  enabled: true
  # HAProxy reloads when an ingress comes or goes, and cuts the streams that are still open this long after.
  hardStopAfterSeconds: 3600
  # In mode rayService. Requests get a 429 at nine tenths of it. A container must be allowed 2.5 open files for each.
  maxConnections: 16384

rayService:
  # The version in the image.
  rayVersion: 2.61.0
  # NewCluster starts a second cluster, then moves the traffic. None changes settings in place, and no pods.
  upgradeStrategy: NewCluster
  # KubeRay's field of this name, such as {redisAddress: "redis:6379"}.
  gcsFaultToleranceOptions: {}
  # The head has no ranks and no GPUs.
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
  # With no spare GPUs, swap these two.
  maxSurge: 1
  maxUnavailable: 0

# These are for the pods that hold ranks. The chart adds the GPUs, and requests CPUs if this does not.
resources:
  requests:
    memory: 4Gi
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []
runtimeClassName: ""

# These are for the head too.
priorityClassName: ""
serviceAccountName: ""
serviceAccount:
  # It is named serviceAccountName, or else like the Service.
  create: false
  annotations: {}
  # For a sidecar that calls Kubernetes. The server does not.
  mountToken: false
podLabels: {}
podAnnotations: {}
env: []
envFrom: []
volumes: []
volumeMounts: []
# Containers, as in a pod. One without an `image` or a `securityContext` gets the server's. The cache is the volume
# named model-cache.
initContainers: []
sidecars: []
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
    drop: [ALL]

service:
  type: ClusterIP
  # The pods listen on it too, as KubeRay cannot map one port to another.
  port: 8000
  annotations: {}

# lockstep.v1.Inference, without TLS. It needs the same API key.
grpc:
  enabled: false
  port: 9000

ingress:
  enabled: false
  className: ""
  hosts: []
  # As in an Ingress: [{secretName: llm-tls, hosts: [llm.example.com]}]
  tls: []
  # Streaming through ingress-nginx. Another controller needs its own: no buffering, and long timeouts.
  annotations:
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
    nginx.ingress.kubernetes.io/proxy-send-timeout: "3600"
    nginx.ingress.kubernetes.io/proxy-body-size: 32m

# Closes all ports but the API's to pods of other releases. The collectives have no other protection.
networkPolicy:
  enabled: true
  # The peers that may reach the API and /metrics. Empty means anyone.
  clients: []
  # The peers that may reach Ray's dashboard port, through which KubeRay deploys the application.
  operator:
    - namespaceSelector: {}
      podSelector:
        matchLabels:
          app.kubernetes.io/component: kuberay-operator

podDisruptionBudget:
  enabled: false
  # Of the pods that hold ranks. The default is all of a RayService's, or all but one of a Deployment's and at least 1.
  minAvailable: null

# For the Prometheus Operator.
podMonitor:
  enabled: false
  interval: 15s
  labels: {}
