{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "lockstep.fullname" . }}
  labels: {{- include "lockstep.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "lockstep.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: {{ int .Values.service.port }}
        {{- if .Values.grpc.enabled }}
        - port: {{ int .Values.grpc.port }}
        {{- end }}
      {{- with .Values.networkPolicy.clients }}
      from:
        {{- toYaml . | nindent 8 }}
        - podSelector:
            matchLabels:
              lockstep/test: {{ include "lockstep.fullname" $ | quote }}
      {{- end }}
    {{- if eq .Values.mode "rayService" }}
    {{- /* Ray and the collectives choose their ports as they start. */}}
    - from:
        - podSelector:
            matchLabels: {{- include "lockstep.selector" . | nindent 14 }}
    {{- /* KubeRay also checks the head's proxy. */}}
    - from: {{- toYaml .Values.networkPolicy.operator | nindent 8 }}
      ports:
        - port: 8265
        - port: {{ int .Values.service.port }}
    {{- end }}
{{- end }}
