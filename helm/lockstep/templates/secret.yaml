{{- $data := dict }}
{{- range $name, $secret := .Values.secrets }}
  {{- if $secret.value }}
    {{- $_ := set $data (include "lockstep.secretKeyRef" (list $ $name) | fromYaml).key (b64enc $secret.value) }}
  {{- end }}
{{- end }}
{{- if $data }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "lockstep.fullname" . }}
  labels: {{- include "lockstep.labels" . | nindent 4 }}
type: Opaque
data: {{- toYaml $data | nindent 2 }}
{{- end }}
