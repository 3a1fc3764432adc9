apiVersion: v1
kind: Pod
metadata:
  name: {{ include "lockstep.fullname" . }}-test
  labels:
    {{- include "lockstep.labels" . | nindent 4 }}
    lockstep/test: {{ include "lockstep.fullname" . | quote }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  restartPolicy: Never
  enableServiceLinks: false
  automountServiceAccountToken: false
  securityContext: {{- toYaml .Values.podSecurityContext | nindent 4 }}
  {{- /* Beside the head or the server, the image has been pulled already. */}}
  {{- $placement := ternary .Values.rayService.head .Values (eq .Values.mode "rayService") }}
  {{- range $field, $value := merge (pick .Values "imagePullSecrets" "serviceAccountName") (pick $placement "nodeSelector" "tolerations") }}
  {{- if $value }}{{ dict $field $value | toYaml | nindent 2 }}{{ end }}
  {{- end }}
  containers:
    - name: test
      image: {{ include "lockstep.image" . | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      command:
        - python
        - -c
        - {{ .Files.Get "files/first_request.py" | toJson }}
      args:
        - http://{{ include "lockstep.fullname" . }}:{{ int .Values.service.port }}
        - {{ get .Values.settings "load-timeout" | toJson | quote }}
      {{- with include "lockstep.secretKeyRef" (list . "apiKey") }}
      env:
        - name: LOCKSTEP_API_KEY
          valueFrom:
            secretKeyRef: {{- . | nindent 14 }}
      {{- end }}
      securityContext: {{- toYaml .Values.securityContext | nindent 8 }}
      resources:
        requests: {cpu: 50m, memory: 64Mi}
        limits: {cpu: 500m, memory: 128Mi}
