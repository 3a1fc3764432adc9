{{/* The settings that the server gets. */}}
{{- define "lockstep.settings" -}}
{{- $settings := dict -}}
{{- range $name, $value := .Values.settings -}}
  {{- if not (kindIs "invalid" $value) }}{{ $_ := set $settings $name $value }}{{ end -}}
{{- end -}}
{{- if $settings.models }}{{ $_ := unset $settings "model" }}{{ else }}{{ $_ := unset $settings "models" }}{{ end -}}
{{- /* Without a limit to go by, the ranks would share out all of the node's cores. */ -}}
{{- if and (eq $settings.device "cpu") (not (hasKey $settings "threads-per-rank")) (not (dig "limits" "cpu" "" .Values.resources)) -}}
  {{- $_ := set $settings "threads-per-rank" 1 -}}
{{- end -}}
{{- /* An update in place would wait for ever for room, as the cluster has pods only for the groups that it runs. */ -}}
{{- if and (eq .Values.mode "rayService") (eq .Values.rayService.upgradeStrategy "None") (not (hasKey $settings "update-surge")) -}}
  {{- $_ := set $settings "update-surge" false -}}
{{- end -}}
{{- if .Values.grpc.enabled }}{{ $_ := set $settings "grpc-port" .Values.grpc.port }}{{ end -}}
{{ toYaml $settings }}
{{- end }}

{{/* Each model's settings, as a list under `all`. */}}
{{- define "lockstep.models" -}}
{{- $all := list -}}
{{- range .Values.settings.models | default (list dict) -}}
  {{- $own := omit $.Values.settings "models" -}}
  {{- range $name, $value := . }}{{ if not (kindIs "invalid" $value) }}{{ $_ := set $own $name $value }}{{ end }}{{ end -}}
  {{- $all = append $all $own -}}
{{- end -}}
{{ toYaml (dict "all" $all) }}
{{- end }}

{{/*
What follows from the settings. Pods are counted without the head. In a RayService each model has pods of its own, so
what is said of one pod holds only where the context has one model.
*/}}
{{- define "lockstep.plan" -}}
{{- $ray := eq .Values.mode "rayService" -}}
{{- $plan := dict "pods" (ternary 0 (int .Values.deployment.replicas) $ray) "autoscales" false -}}
{{- range $settings := (include "lockstep.models" . | fromYaml).all -}}
  {{- $stage := int (get $settings "tensor-parallel-size") -}}
  {{- $ranks := mul $stage (get $settings "pipeline-parallel-size" | default 1) -}}
  {{- $groups := int (get $settings "data-parallel-size") -}}
  {{- $maxGroups := int (get $settings "max-data-parallel-size" | default $groups) -}}
  {{- /* A pod holds whole stages, unless it cannot hold one. */ -}}
  {{- $unit := ternary $stage 1 (le $stage (int $.Values.maxRanksPerPod)) -}}
  {{- $units := div $ranks $unit -}}
  {{- $hosts := int (ceil (divf $units (div $.Values.maxRanksPerPod $unit))) -}}
  {{- $threads := int (get $settings "threads-per-rank" | default 1) -}}
  {{- if $ray -}}
    {{- $_ := set $plan "hostsPerGroup" $hosts -}}
    {{- $_ = set $plan "ranksPerPod" (mul $unit (int (ceil (divf $units $hosts)))) -}}
    {{- $_ = set $plan "cpusPerPod" (mul $plan.ranksPerPod $threads) -}}
    {{- $_ = set $plan "pods" (add $plan.pods (mul $groups $hosts)) -}}
    {{- $_ = set $plan "maxGroups" $maxGroups -}}
    {{- $_ = set $plan "autoscales" (or $plan.autoscales (not (empty (get $settings "max-data-parallel-size")))) -}}
  {{- else -}}
    {{- $_ := set $plan "ranksPerPod" (add $plan.ranksPerPod (mul $ranks $maxGroups)) -}}
    {{- $_ = set $plan "cpusPerPod" (add $plan.cpusPerPod (mul $ranks $maxGroups $threads)) -}}
  {{- end -}}
{{- end -}}
{{- /* Serve keeps a stopping proxy or ingress for 30 s, however few requests it has. */ -}}
{{- $_ := set $plan "drainSeconds" (add (int (ceil (get .Values.settings "shutdown-timeout"))) 30) -}}
{{ toYaml $plan }}
{{- end }}
