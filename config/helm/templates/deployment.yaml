{{- include "llmproxy.validate" . }}
{{- $name := include "llmproxy.fullname" . }}
{{- $secrets := .Values.secrets }}
{{- $adminHost := ternary .Values.listen.host "127.0.0.1" .Values.admin.service.enabled }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "llmproxy.labels" (list . "proxy") | nindent 4 }}
spec:
  replicas: {{ .Values.replicaCount }}
  {{- if or .Values.persistence.enabled (eq .Values.strategy.type "Recreate") }}
  strategy: {type: Recreate}
  {{- else }}
  strategy: {{- toYaml .Values.strategy | nindent 4 }}
  {{- end }}
  selector:
    matchLabels: {{- include "llmproxy.selector" (list . "proxy") | nindent 6 }}
  template:
    metadata:
      {{- $labels := include "llmproxy.labels" (list . "proxy") | fromYaml }}
      labels: {{- merge $labels (.Values.podLabels | default dict) | include "llmproxy.textMap" | nindent 8 }}
      {{- $annotations := deepCopy (.Values.podAnnotations | default dict) }}
      {{- if and .Values.restartOnConfigChange (not .Values.existingConfigMap) }}
      {{- $_ := set $annotations "checksum/config" (include "llmproxy.config" . | sha256sum) }}
      {{- end }}
      annotations: {{- include "llmproxy.textMap" $annotations | nindent 8 }}
    spec:
      serviceAccountName: {{ include "llmproxy.serviceAccount" . | quote }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ .Values.terminationGracePeriodSeconds }}
      {{- $security := deepCopy (.Values.podSecurityContext | default dict) }}
      {{- if and .Values.persistence.enabled $security.runAsGroup }}
      {{- $security = merge $security (dict "fsGroup" $security.runAsGroup "fsGroupChangePolicy" "OnRootMismatch") }}
      {{- end }}
      securityContext: {{- toYaml $security | nindent 8 }}
      {{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      topologySpreadConstraints:
        {{- with .Values.topologySpreadConstraints }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "llmproxy.selector" (list . "proxy") | nindent 14 }}
        {{- end }}
      containers:
        - name: llmproxy
          image: {{ include "llmproxy.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [llmproxy, serve]
          {{- with .Values.extraArgs }}
          args: {{- toStrings . | toYaml | nindent 12 }}
          {{- end }}
          # These are variables and not flags, so that a command under `kubectl exec` needs no flags.
          env:
            - {name: LLMPROXY_CONFIG, value: /etc/llmproxy/llmproxy.yaml}
            - {name: LLMPROXY_HOST, value: {{ quote .Values.listen.host }}}
            - {name: LLMPROXY_PORT, value: {{ quote .Values.listen.port }}}
            - {name: LLMPROXY_WORKERS, value: {{ quote .Values.workers }}}
            - name: LLMPROXY_ADMIN
              value: "{{ ternary (printf "[%s]" $adminHost) $adminHost (contains ":" $adminHost) }}:{{ .Values.admin.port }}"
            - {name: XDG_STATE_HOME, value: /var/lib}
            {{- if not .Values.persistence.enabled }}
            - {name: LLMPROXY_TEMPORARY_DATA, value: "1"}
            {{- end }}
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            {{- range $variable, $secret := dict
              "LLMPROXY_API_KEY" $secrets.apiKey
              "LLMPROXY_BACKEND_KEY" $secrets.backendKey
              "LLMPROXY_ADMIN_KEY" $secrets.adminKey
              "LLMPROXY_STATE" $secrets.stateUrl }}
            {{- if $secret.name }}
            {{- include "llmproxy.secretVariable" (list $variable $secret) | nindent 12 }}
            {{- end }}
            {{- end }}
            {{- if and .Values.valkey.enabled $secrets.valkeyPassword.name }}
            {{- include "llmproxy.secretVariable" (list "VALKEY_PASSWORD" $secrets.valkeyPassword) | nindent 12 }}
            - {name: LLMPROXY_STATE, value: "redis://:$(VALKEY_PASSWORD)@{{ $name }}-valkey:6379"}
            {{- else if .Values.valkey.enabled }}
            - {name: LLMPROXY_STATE, value: "redis://{{ $name }}-valkey:6379"}
            {{- end }}
            {{- range .Values.env }}
            {{- $variable := deepCopy . }}
            {{- if hasKey . "value" }}{{ $_ := set $variable "value" (include "llmproxy.text" .value) }}{{ end }}
            {{- toYaml (list $variable) | nindent 12 }}
            {{- end }}
          ports:
            - {name: http, containerPort: {{ .Values.listen.port }}}
            - {name: admin, containerPort: {{ .Values.admin.port }}}
          {{- range $key := list "envFrom" "startupProbe" "readinessProbe" "livenessProbe" "resources" "securityContext" }}
          {{- with get $.Values $key }}
          {{ $key }}: {{- toYaml . | nindent 12 }}
          {{- end }}
          {{- end }}
          {{- with .Values.preStopSeconds }}
          lifecycle:
            preStop:
              exec: {command: [sleep, {{ quote . }}]}
          {{- end }}
          volumeMounts:
            - {name: config, mountPath: /etc/llmproxy, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: llmproxy-data, mountPath: /var/lib/llmproxy}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ .Values.existingConfigMap | default $name | quote }}}
        - name: tmp
          emptyDir: {medium: Memory, sizeLimit: 16Mi}
        - name: llmproxy-data
          {{- if .Values.persistence.enabled }}
          persistentVolumeClaim: {claimName: {{ .Values.persistence.existingClaim | default $name | quote }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
