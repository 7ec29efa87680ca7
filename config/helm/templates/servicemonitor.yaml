{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "llmproxy.fullname" . }}
  namespace: {{ .Release.Namespace | quote }}
  {{- $labels := include "llmproxy.labels" (list . "proxy") | fromYaml }}
  labels: {{- merge $labels .Values.serviceMonitor.labels | toYaml | nindent 4 }}
spec:
  # The shipped alerts look for job="llmproxy".
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "llmproxy.selector" (list . "proxy") | nindent 6 }}
  endpoints:
    {{- /* The operator labels each target with `endpoint`, for which Prometheus would rename our own label. */}}
    {{- $drop := dict "action" "labeldrop" "regex" "endpoint" }}
    {{- $given := .Values.serviceMonitor.endpoint }}
    {{- $own := dict "port" "http" "path" "/metrics" "interval" .Values.serviceMonitor.interval }}
    {{- /* Series by client key need the admin key. An endpoint can have only one way to authenticate. */}}
    {{- $ownWay := pick $given "authorization" "basicAuth" "bearerTokenFile" "bearerTokenSecret" "oauth2" }}
    {{- if and .Values.secrets.adminKey.name (not $ownWay) }}
    {{- $_ := set $own "authorization" (dict "credentials" (pick .Values.secrets.adminKey "name" "key")) }}
    {{- end }}
    {{- $relabelings := dict "relabelings" (prepend ($given.relabelings | default list) $drop) }}
    {{- list (merge $relabelings $given $own) | toYaml | nindent 4 }}
{{- end }}
