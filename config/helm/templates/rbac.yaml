{{- if .Values.serviceAccount.create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "llmproxy.serviceAccount" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "llmproxy.labels" (list . "proxy") | nindent 4 }}
  annotations: {{- include "llmproxy.textMap" .Values.serviceAccount.annotations | nindent 4 }}
{{- end }}
{{- if .Values.rbac.create }}
{{- range $namespace := concat (list .Release.Namespace .Values.backends.namespace) .Values.rbac.namespaces | compact | uniq }}
{{- $name := include "llmproxy.fullname" $ }}
{{- if ne $namespace $.Release.Namespace }}
{{- /* Releases of one name in two namespaces may watch the same third one. */}}
{{- $name = printf "%s-%s" $.Release.Namespace $name }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  labels: {{- include "llmproxy.labels" (list $ "proxy") | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  {{- if $.Values.rbac.scale }}
  - apiGroups: [apps]
    resources: [deployments/scale, statefulsets/scale]
    verbs: [get, patch]
  - apiGroups: [leaderworkerset.x-k8s.io]
    resources: [leaderworkersets/scale]
    verbs: [get, patch]
  {{- end }}
  {{- with $.Values.rbac.extraRules }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  labels: {{- include "llmproxy.labels" (list $ "proxy") | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - kind: ServiceAccount
    name: {{ include "llmproxy.serviceAccount" $ | quote }}
    namespace: {{ $.Release.Namespace | quote }}
{{- end }}
{{- end }}
