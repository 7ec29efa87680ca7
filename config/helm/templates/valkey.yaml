{{- if .Values.valkey.enabled }}
{{- $name := printf "%s-valkey" (include "llmproxy.fullname" .) }}
{{- $password := .Values.secrets.valkeyPassword }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "llmproxy.labels" (list . "valkey") | nindent 4 }}
spec:
  replicas: 1
  # Two at once would split the proxies between them.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "llmproxy.selector" (list . "valkey") | nindent 6 }}
  template:
    metadata:
      # These hold no version, so that an upgrade of the chart does not restart the store and empty it.
      labels: {{- include "llmproxy.selector" (list . "valkey") | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {{- toYaml .Values.valkey.podSecurityContext | nindent 8 }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- range $key := list "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values.valkey $key }}
      {{ $key }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      containers:
        - name: valkey
          image: {{ quote .Values.valkey.image }}
          command: [valkey-server]
          args:
            - --save
            - ""
            - --protected-mode
            - "no"
            - --maxmemory
            - {{ quote .Values.valkey.maxMemory }}
            - --maxmemory-policy
            - volatile-lru
          {{- if $password.name }}
            - --requirepass
            - $(VALKEY_PASSWORD)
          env: {{- include "llmproxy.secretVariable" (list "VALKEY_PASSWORD" $password) | nindent 12 }}
          {{- end }}
          ports:
            - {name: valkey, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: valkey}
            periodSeconds: 2
          livenessProbe:
            # Any reply passes, also one that asks for the password.
            exec: {command: [valkey-cli, ping]}
            timeoutSeconds: 5
          resources: {{- toYaml .Values.valkey.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "llmproxy.labels" (list . "valkey") | nindent 4 }}
spec:
  selector: {{- include "llmproxy.selector" (list . "valkey") | nindent 4 }}
  ports:
    - {name: valkey, port: 6379, targetPort: valkey}
{{- if .Values.valkey.networkPolicy }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "llmproxy.labels" (list . "valkey") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "llmproxy.selector" (list . "valkey") | nindent 6 }}
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "llmproxy.selector" (list . "proxy") | nindent 14 }}
      ports:
        - {port: valkey}
{{- end }}
{{- end }}
