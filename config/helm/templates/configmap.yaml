{{- if not .Values.existingConfigMap }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "llmproxy.fullname" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "llmproxy.labels" (list . "proxy") | nindent 4 }}
data: {{- dict "llmproxy.yaml" (include "llmproxy.config" .) | toYaml | nindent 2 }}
{{- end }}
