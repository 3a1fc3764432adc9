{{- if .Values.modelCache.createClaim }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "lockstep.fullname" . }}-cache
  labels: {{- include "lockstep.labels" . | nindent 4 }}
spec:
  accessModes: {{- toYaml .Values.modelCache.accessModes | nindent 4 }}
  {{- with .Values.modelCache.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ .Values.modelCache.size }}
{{- end }}
