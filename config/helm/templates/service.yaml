apiVersion: v1
kind: Service
metadata:
  name: {{ include "llmproxy.fullname" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "llmproxy.labels" (list . "proxy") | nindent 4 }}
  annotations: {{- include "llmproxy.textMap" .Values.service.annotations | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "llmproxy.selector" (list . "proxy") | nindent 4 }}
  ports:
    - name: http
      port: {{ .Values.service.port }}
      targetPort: http
      {{- with .Values.service.nodePort }}
      nodePort: {{ . }}
      {{- end }}
{{- if .Values.admin.service.enabled }}
---
# It is a Service of its own, so that a load balancer for clients never publishes the admin port.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "llmproxy.fullname" . }}-admin
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "llmproxy.labels" (list . "admin") | nindent 4 }}
spec:
  selector: {{- include "llmproxy.selector" (list . "proxy") | nindent 4 }}
  ports:
    - {name: admin, port: {{ .Values.admin.port }}, targetPort: admin}
{{- end }}
