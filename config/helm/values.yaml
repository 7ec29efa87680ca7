# docs/helm.md in the repository has examples.

# No image is published. Build the Dockerfile, push the image to your registry, and name it here.
image:
  repository: registry.example.com/llmproxy
  tag: ""  # Empty means the chart's appVersion.
  digest: ""  # Such as sha256:…; it wins over the tag.
  pullPolicy: IfNotPresent
imagePullSecrets: []

nameOverride: ""
fullnameOverride: ""

# Several replicas act as one gateway only with a store: set valkey.enabled or secrets.stateUrl.
replicaCount: 1
# Processes in each pod: a number, or `auto`, which follows resources.limits.cpu.
workers: 1
resources:
  requests: {cpu: 500m, memory: 256Mi}
  limits: {memory: 2Gi}

# The data folder, with usage, budgets and keys. Without a claim it outlives the container, but not the pod.
persistence:
  enabled: false  # This is for one pod, which is then stopped before its replacement starts.
  size: 16Gi
  storageClass: ""  # Empty means the cluster's default.
  existingClaim: ""

# The pods of the pool `default`, unless `config` has pools of its own.
backends:
  selector: app=vllm
  ports: [8000]
  namespace: ""  # Empty means the release's.

# The proxy's config file, in one of three forms. The chart sets `listen` and `admin.listen`.
# 1. As values. Helm sorts the keys, so the pools come in the order of their names.
config: {}
# 2. As text, which is used as it stands: --set-file configText=llmproxy.yaml
configText: ""
# 3. As a ConfigMap of yours, with the key llmproxy.yaml.
existingConfigMap: ""
# With false, the pods stay, and reload a changed config once the kubelet has delivered it.
restartOnConfigChange: true

# Each names a Secret of yours and a key in it. The chart creates no Secret.
secrets:
  apiKey: {name: "", key: api-key}  # What clients must send. Separate several with commas.
  backendKey: {name: "", key: backend-key}  # What the servers of the pool `default` require.
  adminKey: {name: "", key: admin-key}  # With client keys, drains and metrics by key need it.
  stateUrl: {name: "", key: state-url}  # The URL of a Valkey or Redis of yours.
  valkeyPassword: {name: "", key: password}  # For the chart's Valkey. Use only letters and digits.
# More variables, which the config can use as ${NAME}. The chart also sets NODE_NAME.
env: []
envFrom: []
extraArgs: []
extraVolumes: []
extraVolumeMounts: []

listen:
  host: 0.0.0.0  # In a cluster that has only IPv6, write "::".
  port: 8080

service:
  type: ClusterIP
  port: 8080
  nodePort: 0  # With 0, Kubernetes chooses one if the type needs it.
  annotations: {}

# The dashboard and the admin API are on the pod's loopback, for `kubectl port-forward` and `kubectl exec`.
admin:
  port: 8081
  service:
    enabled: false  # Also serve them to the cluster. This needs secrets.adminKey.

ingress:
  enabled: false
  className: ""
  annotations: {}
  hosts: []  # Such as [llm.example.com]. Empty means any host.
  paths: [/v1]  # `/` would also publish /metrics, which needs no key.
  tls: []

serviceAccount:
  create: true
  name: ""
  annotations: {}

rbac:
  create: true
  # Pods may be listed and watched in the release's namespace, in backends.namespace, and in these.
  namespaces: []
  # Let the `kubernetes` activator scale Deployments, StatefulSets and LeaderWorkerSets there.
  scale: false
  extraRules: []

# The process has a minute to start, before the other two probes begin.
startupProbe:
  httpGet: {path: /livez, port: http}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: 30
readinessProbe:
  httpGet: {path: /health, port: http}
  periodSeconds: 2
  timeoutSeconds: 2
livenessProbe:
  httpGet: {path: /livez, port: http}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6

# New connections keep arriving until every node has heard that the pod is leaving.
preStopSeconds: 5
# Keep it longer than preStopSeconds plus `timeouts.drain` (5m), so that open streams can finish.
terminationGracePeriodSeconds: 330
strategy:
  type: RollingUpdate
  rollingUpdate: {maxUnavailable: 0, maxSurge: 1}

podDisruptionBudget:
  enabled: true  # It is made only for two replicas or more.
  maxUnavailable: 1

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []  # Empty spreads the replicas over nodes where it can.
priorityClassName: ""

# This needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  labels: {}  # What your Prometheus selects, such as {release: kube-prometheus-stack}.
  interval: 15s
  endpoint: {}  # More fields of the endpoint, such as scheme and tlsConfig.

# One Valkey with no disk. While it is away the proxies route alone, and they refill it when it is back.
valkey:
  enabled: false
  image: valkey/valkey:9-alpine
  maxMemory: 768mb  # Keep it below the memory limit.
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}
  networkPolicy: true  # Only the proxies may connect. This needs a network plugin that enforces policies.
  podSecurityContext:
    runAsNonRoot: true
    runAsUser: 999
    runAsGroup: 999
    seccompProfile: {type: RuntimeDefault}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# Scale the model servers on the proxy's demand. This needs KEDA, and a Prometheus that scrapes the proxy.
keda:
  enabled: false
  serverAddress: http://prometheus.monitoring.svc:9090
  authenticationRef: {}  # A TriggerAuthentication of yours, as {name: …}.
  metadata: {}  # More fields of the trigger, such as authModes.
  # Labels that pick this release's series. With the chart's ServiceMonitor, it adds namespace and service.
  matchLabels: {}
  window: 2m  # Keep it at two scrape intervals or more.
  # A target may override each of these five.
  threshold: 32  # Requests for each replica.
  minReplicaCount: 0
  maxReplicaCount: 4
  pollingInterval: 5
  cooldownPeriod: 900
  # One for each pool. A target may also have `apiVersion`, `kind` and `namespace`.
  targets:
    - {pool: default, name: vllm}
