{{/*
The pod template of one role. Takes a dict of:
  root        the chart's context
  role        head, worker or server
  container   the container's fields that depend on the role
  env         variables that depend on the role
*/}}
{{- define "lockstep.pod" -}}
{{- $values := .root.Values -}}
{{- $plan := include "lockstep.plan" .root | fromYaml -}}
{{- $head := eq .role "head" -}}
{{- $placement := ternary $values.rayService.head $values $head -}}
{{- $labels := dict "app.kubernetes.io/instance" .root.Release.Name "app.kubernetes.io/component" .role -}}
metadata:
  labels: {{- merge $labels (include "lockstep.selector" .root | fromYaml) $values.podLabels | toYaml | nindent 4 }}
  annotations:
    {{- /* KubeRay replaces a cluster only if a pod changes. Serve would take new settings in place, with no
    room for a new group, and new replica counts and Service types would be ignored. */}}
    checksum/config: {{ list $values.settings $values.secrets $values.service.type | toJson | sha256sum | quote }}
    {{- with $values.podAnnotations }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  terminationGracePeriodSeconds: {{ add $plan.drainSeconds 15 }}
  {{- /* A Service named lockstep would add LOCKSTEP_* variables. */}}
  enableServiceLinks: false
  {{- /* Only Ray's autoscaler, beside the head, calls Kubernetes. */}}
  automountServiceAccountToken: {{ and $head (gt (int $plan.maxPods) (int $plan.pods)) }}
  securityContext: {{- toYaml $values.podSecurityContext | nindent 4 }}
  {{- $optional := merge
    (pick $values "imagePullSecrets" "priorityClassName" "serviceAccountName")
    (pick $placement "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "runtimeClassName")
  }}
  {{- range $field, $value := $optional }}
  {{- if $value }}{{ dict $field $value | toYaml | nindent 2 }}{{ end }}
  {{- end }}
  containers:
    - name: lockstep
      image: {{ include "lockstep.image" .root | quote }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      {{- toYaml .container | nindent 6 }}
      securityContext: {{- toYaml $values.securityContext | nindent 8 }}
      resources: {{- ternary (toYaml $placement.resources) (include "lockstep.rankResources" .root) $head | nindent 8 }}
      env: {{- include "lockstep.env" . | nindent 8 }}
      {{- with $values.envFrom }}
      envFrom: {{- toYaml . | nindent 8 }}
      {{- end }}
      volumeMounts:
        - name: model-cache
          mountPath: /cache
        - name: shared-memory
          mountPath: /dev/shm
        - name: tmp
          mountPath: /tmp
        {{- with $values.volumeMounts }}{{ toYaml . | nindent 8 }}{{ end }}
  volumes:
    - name: model-cache
      {{- if or $values.modelCache.existingClaim $values.modelCache.createClaim }}
      persistentVolumeClaim:
        claimName: {{ $values.modelCache.existingClaim | default (printf "%s-cache" (include "lockstep.fullname" .root)) | quote }}
      {{- else }}
      emptyDir: {}
      {{- end }}
    - name: shared-memory
      emptyDir:
        medium: Memory
        sizeLimit: {{ $values.sharedMemory.size }}
    - name: tmp
      emptyDir: {}
    {{- with $values.volumes }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}

{{- define "lockstep.rankResources" -}}
{{- $plan := include "lockstep.plan" . | fromYaml -}}
{{- $derived := dict -}}
{{- /* A limit is also the default request. The one more CPU is for Ray, a controller and an ingress. */ -}}
{{- if not (dig "limits" "cpu" "" .Values.resources) -}}
  {{- $_ := set $derived "requests" (dict "cpu" (add1 (mul $plan.ranksPerPod $plan.threadsPerRank))) -}}
{{- end -}}
{{- if eq .Values.settings.device "cuda" -}}
  {{- $_ := set $derived "limits" (dict .Values.gpuResourceName $plan.ranksPerPod) -}}
{{- end -}}
{{ merge (deepCopy .Values.resources) $derived | toYaml }}
{{- end }}

{{/* Takes the dict of lockstep.pod. A variable in `env` replaces the chart's own. */}}
{{- define "lockstep.env" -}}
{{- $values := .root.Values -}}
{{- $plain := merge (dict
  "XDG_CACHE_HOME" "/cache"
  "TRITON_HOME" "/cache/lockstep"
  "RAY_USAGE_STATS_ENABLED" "0"
  "RAY_USAGE_STATS_REPORT_URL" "disabled"
  "RAY_SERVE_ENABLE_HA_PROXY" (ternary "1" "0" $values.haproxy.enabled)
  "RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S" (toString (int $values.haproxy.hardStopAfterSeconds))
) .env -}}
{{- /* Serve parses a whole gRPC message, by default of up to 2 GB, before the key can be checked. */ -}}
{{- if and $values.grpc.enabled (not (get $values.settings "max-body-bytes")) -}}
  {{- $_ := set $plain "RAY_SERVE_GRPC_MAX_MESSAGE_SIZE" "67108864" -}}
{{- end -}}
{{- /* Workers get the API key too: Ray may run the builder on any node, and the key is read there. */ -}}
{{- $secrets := dict "LOCKSTEP_API_KEY" "apiKey" "HF_TOKEN" "hubToken" "RAY_AUTH_TOKEN" "rayToken" -}}
{{- range $values.env }}{{ $_ := unset $plain .name }}{{ $_ := unset $secrets .name }}{{ end -}}
{{- $env := list -}}
{{- range $name, $value := $plain }}{{ $env = append $env (dict "name" $name "value" $value) }}{{ end -}}
{{- range $name, $secret := $secrets -}}
  {{- with include "lockstep.secretKeyRef" (list $.root $secret) -}}
    {{- $env = append $env (dict "name" $name "valueFrom" (dict "secretKeyRef" (fromYaml .))) -}}
  {{- end -}}
{{- end -}}
{{ concat $env $values.env | toYaml }}
{{- end }}
