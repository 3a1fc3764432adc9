{{- if .Values.podDisruptionBudget.enabled }}
{{- $pods := int (include "lockstep.plan" . | fromYaml).pods }}
{{- $ray := eq .Values.mode "rayService" }}
{{- $least := .Values.podDisruptionBudget.minAvailable }}
{{- if kindIs "invalid" $least }}{{ $least = ternary $pods (max 1 (sub $pods 1)) $ray }}{{ end }}
{{- /* Kubernetes cannot work out maxUnavailable or a percentage for a RayCluster's pods. */}}
{{- range $role, $count := ternary (dict "head" 1 "worker" $least) (dict "server" $least) $ray }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "lockstep.fullname" $ }}-{{ $role }}
  labels: {{- include "lockstep.labels" $ | nindent 4 }}
spec:
  minAvailable: {{ int $count }}
  selector:
    matchLabels:
      {{- include "lockstep.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $role }}
{{- end }}
{{- end }}
