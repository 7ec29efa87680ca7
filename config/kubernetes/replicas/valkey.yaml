# One Valkey with no disk: while it is away the proxies route alone, and they refill it when it is back.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: llmproxy-valkey
spec:
  replicas: 1
  # Two at once would split the proxies between them.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: llmproxy-valkey}
  template:
    metadata:
      labels: {app.kubernetes.io/name: llmproxy-valkey}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: valkey
          image: valkey/valkey:9-alpine
          command: [valkey-server]
          args: [--save, "", --protected-mode, "no", --maxmemory, 768mb, --maxmemory-policy, volatile-lru]
          ports:
            - {name: valkey, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: valkey}
            periodSeconds: 2
          livenessProbe:
            exec: {command: [valkey-cli, ping]}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: llmproxy-valkey
spec:
  selector: {app.kubernetes.io/name: llmproxy-valkey}
  ports:
    - {name: valkey, port: 6379, targetPort: valkey}
---
# It has no password, so only the proxies may reach it. This needs a network plugin that enforces policies.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: llmproxy-valkey
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: llmproxy-valkey}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: llmproxy}
      ports:
        - {port: valkey}
