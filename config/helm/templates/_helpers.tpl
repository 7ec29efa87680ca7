{{- define "llmproxy.name" -}}
{{ .Values.nameOverride | default .Chart.Name | trunc 63 | trimSuffix "-" }}
{{- end }}

{{/* A Service's name has at most 63 characters, and the longest suffix here is "-valkey". */}}
{{- define "llmproxy.fullname" -}}
{{- $name := include "llmproxy.name" . }}
{{- $joined := ternary .Release.Name (printf "%s-%s" .Release.Name $name) (contains $name .Release.Name) }}
{{- .Values.fullnameOverride | default $joined | trunc 56 | trimSuffix "-" }}
{{- end }}

{{/* This and the next take a list: the root, and the component. */}}
{{- define "llmproxy.selector" -}}
{{- $root := first . -}}
app.kubernetes.io/name: {{ include "llmproxy.name" $root | quote }}
app.kubernetes.io/instance: {{ $root.Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "llmproxy.labels" -}}
{{- $root := first . -}}
{{ include "llmproxy.selector" . }}
app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $root.Release.Service }}
helm.sh/chart: {{ printf "%s-%s" $root.Chart.Name $root.Chart.Version | replace "+" "_" }}
{{- end }}

{{- define "llmproxy.serviceAccount" -}}
{{- $default := ternary (include "llmproxy.fullname" .) "default" .Values.serviceAccount.create }}
{{- .Values.serviceAccount.name | default $default }}
{{- end }}

{{/* Helm reads 1234567 and true as a number and a boolean, where Kubernetes wants text. */}}
{{- define "llmproxy.text" -}}
{{- if kindIs "string" . }}{{ . }}{{ else if not (kindIs "invalid" .) }}{{ toJson . }}{{ end }}
{{- end }}

{{- define "llmproxy.textMap" -}}
{{- $texts := dict }}
{{- range $key, $value := . }}{{ $_ := set $texts $key (include "llmproxy.text" $value) }}{{ end }}
{{- toYaml $texts }}
{{- end }}

{{- define "llmproxy.image" -}}
{{- with .Values.image }}
{{- if .digest }}{{ .repository }}@{{ .digest }}{{ else }}{{ .repository }}:{{ include "llmproxy.text" (.tag | default $.Chart.AppVersion) }}{{ end }}
{{- end }}
{{- end }}

{{- define "llmproxy.config" -}}
{{- if .Values.configText }}
{{- .Values.configText }}
{{- else }}
{{- $config := deepCopy (.Values.config | default dict) }}
{{- if not $config.pools }}
{{- $source := dict "type" "kubernetes" "hostname" "node" }}
{{- range $key, $value := .Values.backends }}
{{- if $value }}{{ $_ := set $source $key $value }}{{ end }}
{{- end }}
{{- $pool := dict "discovery" (list $source) }}
{{- if .Values.keda.enabled }}
{{- /* With no activator the proxy only holds requests, and KEDA does the scaling. */}}
{{- $_ := set $pool "pre_schedule" (dict "type" "scale-from-zero" "wait" "10m") }}
{{- end }}
{{- $_ := set $config "pools" (dict "default" $pool) }}
{{- end }}
{{- toYaml $config }}
{{- end }}
{{- end }}

{{/* It takes a list: the variable's name, and an entry of `secrets`. */}}
{{- define "llmproxy.secretVariable" -}}
- name: {{ first . }}
  valueFrom:
    secretKeyRef: {name: {{ (last .).name | quote }}, key: {{ (last .).key | quote }}}
{{- end }}

{{/* Refuses values that contradict each other. values.schema.json checks each value alone. */}}
{{- define "llmproxy.validate" -}}
{{- $pools := (include "llmproxy.config" . | fromYaml).pools }}
{{- if and (kindIs "map" $pools) (not .Values.existingConfigMap) }}
{{- if and .Values.secrets.backendKey.name (not (hasKey $pools "default")) }}
{{- fail "secrets.backendKey is for the pool `default`; give other pools an api_key from a variable in env" }}
{{- end }}
{{- range ternary .Values.keda.targets list .Values.keda.enabled }}
{{- if not (hasKey $pools .pool) }}
{{- fail (printf "keda.targets names the pool `%s`, which the config does not have" .pool) }}
{{- end }}
{{- end }}
{{- end }}
{{- with .Values }}
{{- if gt (len (compact (list .config .configText .existingConfigMap))) 1 }}
{{- fail "set only one of config, configText and existingConfigMap" }}
{{- end }}
{{- if and .valkey.enabled .secrets.stateUrl.name }}
{{- fail "valkey.enabled and secrets.stateUrl each give a store; set only one" }}
{{- end }}
{{- if and .persistence.enabled (gt (int .replicaCount) 1) }}
{{- fail "persistence is for one pod; several keep their data in a store, so set secrets.stateUrl instead" }}
{{- end }}
{{- if and .admin.service.enabled (not .secrets.adminKey.name) }}
{{- fail "admin.service.enabled needs a key; name its Secret in secrets.adminKey.name" }}
{{- end }}
{{- if and .rbac.create (not .serviceAccount.create) (not .serviceAccount.name) }}
{{- fail "the Role would go to every pod of the account `default`; set serviceAccount.name, or rbac.create=false" }}
{{- end }}
{{- end }}
{{- end }}
