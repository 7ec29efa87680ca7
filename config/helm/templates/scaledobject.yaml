{{- if .Values.keda.enabled }}
{{- $keda := .Values.keda }}
{{- range $target := $keda.targets }}
{{- $labels := merge (dict "pool" $target.pool) $keda.matchLabels }}
{{- if $.Values.serviceMonitor.enabled }}
{{- $labels = merge $labels (dict "namespace" $.Release.Namespace "service" (include "llmproxy.fullname" $)) }}
{{- end }}
{{- $matchers := list }}
{{- range $label, $value := $labels }}
{{- $matchers = append $matchers (printf "%s=%s" $label (quote $value)) }}
{{- end }}
{{- $demand := printf "llmproxy_demand_requests{%s}" (join "," $matchers) }}
{{- $ended := printf "llmproxy_queue_time_seconds_count{%s}" (join "," $matchers) }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ quote $target.name }}
  namespace: {{ $target.namespace | default $.Values.backends.namespace | default $.Release.Namespace | quote }}
  labels: {{- include "llmproxy.labels" (list $ "scaler") | nindent 4 }}
spec:
  scaleTargetRef: {{- pick $target "apiVersion" "kind" "name" | toYaml | nindent 4 }}
  {{- range $key := list "minReplicaCount" "maxReplicaCount" "pollingInterval" "cooldownPeriod" }}
  {{ $key }}: {{ dig $key (get $keda $key) $target }}
  {{- end }}
  triggers:
    - type: prometheus
      {{- with $keda.authenticationRef }}
      authenticationRef: {{- toYaml . | nindent 8 }}
      {{- end }}
      metadata:
        serverAddress: {{ quote $keda.serverAddress }}
        # The peak of the requests queued or in flight. Failing that, 1 if a request came and went between
        # two scrapes, which raises a counter or starts one. Failing that, 0.
        query: |-
          max_over_time(sum({{ $demand }})[{{ $keda.window }}:5s]) > 0
          or group(increase({{ $ended }}[{{ $keda.window }}]) > 0)
          or group({{ $ended }} > 0
            unless last_over_time({{ $ended }}[1h] offset {{ $keda.window }}))
          or sum({{ $demand }})
        threshold: {{ dig "threshold" $keda.threshold $target | quote }}
        # A missing metric is an error. Read as zero, it would scale a busy pool down.
        ignoreNullValues: "false"
        {{- range $key, $value := $keda.metadata }}
        {{ $key }}: {{ quote $value }}
        {{- end }}
{{- end }}
{{- end }}
