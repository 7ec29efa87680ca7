{{- with .Values.persistence }}
{{- if and .enabled (not .existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "llmproxy.fullname" $ }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "llmproxy.labels" (list $ "proxy") | nindent 4 }}
  # It holds the keys and the usage, so it outlives the release.
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [ReadWriteOnce]
  {{- with .storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote .size }}}
{{- end }}
{{- end }}
