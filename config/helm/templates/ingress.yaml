{{- if .Values.ingress.enabled }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "llmproxy.fullname" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "llmproxy.labels" (list . "proxy") | nindent 4 }}
  annotations: {{- include "llmproxy.textMap" .Values.ingress.annotations | nindent 4 }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with .Values.ingress.tls }}
  tls: {{- toYaml . | nindent 4 }}
  {{- end }}
  rules:
    {{- range .Values.ingress.hosts | default (list "") }}
    - host: {{ quote . }}
      http:
        paths:
          {{- range $.Values.ingress.paths }}
          - path: {{ quote . }}
            pathType: Prefix
            backend:
              service:
                name: {{ include "llmproxy.fullname" $ }}
                port: {name: http}
          {{- end }}
    {{- end }}
{{- end }}
