{{- /* A RayService's is made by KubeRay, which moves it from one cluster to the next. */}}
{{- if eq .Values.mode "deployment" }}
{{- $ports := dict "http" .Values.service.port }}
{{- if .Values.grpc.enabled }}{{ $_ := set $ports "grpc" .Values.grpc.port }}{{ end }}
{{- range $name, $port := $ports }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "lockstep.fullname" $ }}{{ if eq $name "grpc" }}-grpc{{ end }}
  labels: {{- include "lockstep.labels" $ | nindent 4 }}
  {{- with $.Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $.Values.service.type }}
  selector: {{- include "lockstep.selector" $ | nindent 4 }}
  ports:
    - name: {{ $name }}
      port: {{ int $port }}
      targetPort: {{ $name }}
      appProtocol: {{ ternary "kubernetes.io/h2c" "http" (eq $name "grpc") }}
{{- end }}
{{- end }}
