{{- if eq .Values.mode "deployment" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "lockstep.fullname" . }}
  labels: {{- include "lockstep.labels" . | nindent 4 }}
spec:
  replicas: {{ ternary 0 (int .Values.deployment.replicas) .Values.suspend }}
  {{- /* The wait for a node, a download, and a load. */}}
  {{- $load := get .Values.settings "load-timeout" }}
  progressDeadlineSeconds: {{ int (ceil (addf (get .Values.settings "placement-timeout") $load $load)) }}
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: {{ int .Values.deployment.maxSurge }}
      maxUnavailable: {{ int .Values.deployment.maxUnavailable }}
  selector:
    matchLabels: {{- include "lockstep.selector" . | nindent 6 }}
  template:
    {{- include "lockstep.pod" (dict "root" . "role" "server" "env" dict "container" (include "lockstep.server" . | fromYaml)) | nindent 4 }}
{{- end }}
