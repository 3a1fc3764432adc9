{{- if .Values.grpc.enabled -}}
  {{- fail (printf "grpc.enabled cannot be set: Lockstep %s has no gRPC server. Use the HTTP API" .Chart.AppVersion) -}}
{{- end -}}
