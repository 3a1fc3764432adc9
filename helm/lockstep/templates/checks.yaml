{{- /* What values.schema.json cannot say, or cannot explain. This renders nothing. */ -}}
{{- $settings := .Values.settings -}}
{{- $plan := include "lockstep.plan" . | fromYaml -}}
{{- $ray := eq .Values.mode "rayService" -}}

{{- $elsewhere := dict
  "api-key" "set secrets.apiKey.value or secrets.apiKey.existingSecret, so that the key is kept in a Secret"
  "api-key-file" "set secrets.apiKeys.values or secrets.apiKeys.existingSecret, which the chart mounts as files"
  "port" "set service.port"
  "grpc-port" "set grpc.port"
  "host" "the pods listen on every address"
  "ssl-certfile" "the probes speak plain HTTP, so set ingress.tls"
  "ssl-keyfile" "the probes speak plain HTTP, so set ingress.tls"
  "address" "the chart starts its own Ray"
  "config" "put that file's lines under settings"
-}}
{{- range $name, $remedy := $elsewhere -}}
  {{- if hasKey $settings $name }}{{ fail (printf "settings.%s cannot be set: %s" $name $remedy) }}{{ end -}}
{{- end -}}

{{- range $entry := $settings.models -}}
  {{- range $name := concat (keys $elsewhere) (list "device" "shutdown-timeout") -}}
    {{- if hasKey $entry $name -}}
      {{- fail (printf "an entry of settings.models cannot set %s, which is the whole release's" $name) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}

{{- range (include "lockstep.models" . | fromYaml).all -}}
  {{- $groups := int (get . "data-parallel-size") -}}
  {{- with get . "max-data-parallel-size" -}}
    {{- if lt (int .) $groups -}}
      {{- fail (printf "settings.max-data-parallel-size is %d, below data-parallel-size, which is %d" (int .) $groups) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}

{{- range $name, $secret := .Values.secrets -}}
  {{- if and $secret.value $secret.existingSecret -}}
    {{- fail (printf "secrets.%s has both a value and an existingSecret: give one" $name) -}}
  {{- end -}}
{{- end -}}

{{- $several := .Values.secrets.apiKeys | default dict -}}
{{- if and (include "lockstep.secretKeyRef" (list . "apiKey")) (dig "values" "default" "" $several) -}}
  {{- fail "secrets.apiKeys.values has a key named default, which is the name of secrets.apiKey: rename it" -}}
{{- end -}}
{{- range $name := list "hubToken" "rayToken" -}}
  {{- if and $several.existingSecret (eq $several.existingSecret (get $.Values.secrets $name).existingSecret) -}}
    {{- fail (printf "every entry of secrets.apiKeys.existingSecret is an API key, so it cannot hold secrets.%s too: use two Secrets" $name) -}}
  {{- end -}}
{{- end -}}
{{- /* A schema's error would quote the key. */ -}}
{{- range $name, $key := $several.values -}}
  {{- if and (kindIs "string" $key) (not (regexMatch "^[^\r\n]+$" (trim $key))) -}}
    {{- fail (printf "secrets.apiKeys.values.%s is blank or has several lines: give it one key, or remove it" $name) -}}
  {{- end -}}
{{- end -}}
{{- range .Values.env -}}
  {{- if and (has .name (list "LOCKSTEP_API_KEY" "LOCKSTEP_API_KEY_FILE")) (or $several.values $several.existingSecret) -}}
    {{- fail (printf "env sets %s, which would replace secrets.apiKeys: give one" .name) -}}
  {{- end -}}
{{- end -}}

{{- $caches := list -}}
{{- range list "createClaim" "existingClaim" "claimPerPod" -}}
  {{- if get $.Values.modelCache . }}{{ $caches = append $caches . }}{{ end -}}
{{- end -}}
{{- if gt (len $caches) 1 -}}
  {{- fail (printf "modelCache has both %s and %s: turn one off" (first $caches) (last $caches)) -}}
{{- end -}}

{{- range $name, $_ := .Values.commonLabels -}}
  {{- if regexMatch "^(app.kubernetes.io/(name|instance|version|managed-by|component)$|helm.sh/chart$|lockstep/)" $name -}}
    {{- fail (printf "commonLabels cannot set %s: the chart sets it" $name) -}}
  {{- end -}}
{{- end -}}

{{- $containers := list "lockstep" "autoscaler" "wait-gcs-ready" -}}
{{- range concat (.Values.initContainers | default list) (.Values.sidecars | default list) -}}
  {{- if has .name $containers -}}
    {{- fail (printf "initContainers and sidecars cannot name a container %s: the pod may have one already" .name) -}}
  {{- end -}}
  {{- $containers = append $containers .name -}}
{{- end -}}

{{- range $kind := list "requests" "limits" -}}
  {{- if hasKey (get $.Values.resources $kind | default dict) $.Values.gpuResourceName -}}
    {{- fail (printf "resources.%s cannot set %s: GPUs follow from settings.device, tensor-parallel-size and pipeline-parallel-size" $kind $.Values.gpuResourceName) -}}
  {{- end -}}
{{- end -}}

{{- if and .Values.ingress.enabled (not .Values.ingress.hosts) -}}
  {{- fail "ingress.hosts is empty: name at least one host" -}}
{{- end -}}

{{- if not (regexMatch "^[a-z][-a-z0-9]*$" (include "lockstep.fullname" .)) -}}
  {{- fail (printf "%s cannot name a Service, which starts with a letter and has no dots: set fullnameOverride" (include "lockstep.fullname" .)) -}}
{{- end -}}

{{- $ports := dict "service.port" (int .Values.service.port) -}}
{{- if .Values.grpc.enabled -}}
  {{- $_ := set $ports "grpc.port" (int .Values.grpc.port) -}}
  {{- if eq (int .Values.grpc.port) (int .Values.service.port) -}}
    {{- fail (printf "grpc.port and service.port are both %d: change one" (int .Values.grpc.port)) -}}
  {{- end -}}
{{- end -}}

{{- if $ray -}}
  {{- range $name, $port := $ports -}}
    {{- if or (has $port (list 6379 8080 8265 8404 9101)) (ge $port 10001) -}}
      {{- fail (printf "%s is %d, but Ray uses 6379, 8080, 8265, 8404, 9101 and ports above 10000: choose another" $name $port) -}}
    {{- end -}}
  {{- end -}}
  {{- if hasKey .Values.podLabels "app.kubernetes.io/name" -}}
    {{- fail "podLabels cannot set app.kubernetes.io/name: KubeRay finds the head by it" -}}
  {{- end -}}
  {{- if hasKey .Values.rayService.gcsFaultToleranceOptions "externalStorageNamespace" -}}
    {{- fail "rayService.gcsFaultToleranceOptions cannot set externalStorageNamespace: an upgrade's two clusters would share their state" -}}
  {{- end -}}
{{- else -}}
  {{- if gt (int $plan.ranksPerPod) (int .Values.maxRanksPerPod) -}}
    {{- fail (printf "a Deployment's pod would hold %d ranks, but maxRanksPerPod is %d: use mode rayService, or fewer ranks or groups" (int $plan.ranksPerPod) (int .Values.maxRanksPerPod)) -}}
  {{- end -}}
  {{- if .Values.rayService.gcsFaultToleranceOptions -}}
    {{- fail "rayService.gcsFaultToleranceOptions needs mode rayService" -}}
  {{- end -}}
  {{- if not (or .Values.deployment.maxSurge .Values.deployment.maxUnavailable) -}}
    {{- fail "deployment.maxSurge and deployment.maxUnavailable are both 0, so no pod could be replaced: raise one" -}}
  {{- end -}}
{{- end -}}
