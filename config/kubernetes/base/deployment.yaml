apiVersion: apps/v1
kind: Deployment
metadata:
  name: llmproxy
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: llmproxy}
  template:
    metadata:
      labels: {app.kubernetes.io/name: llmproxy}
      # With client keys, series by key need a scrape job that sends the admin key: see docs/observability.md.
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8080"}
    spec:
      serviceAccountName: llmproxy
      enableServiceLinks: false
      # Longer than the preStop pause plus `timeouts.drain` (5m), so that open streams can finish.
      terminationGracePeriodSeconds: 330
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: llmproxy
          image: llmproxy
          command: [llmproxy, serve, --config, /etc/llmproxy/llmproxy.yaml]
          env:
            - {name: LLMPROXY_TEMPORARY_DATA, value: "1"}  # Remove this if `data` becomes a lasting volume.
          ports:
            - {name: http, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # New connections keep arriving until every node has heard that the pod is leaving.
            preStop:
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/llmproxy, readOnly: true}
            - {name: data, mountPath: /var/lib/llmproxy}
      volumes:
        - name: config
          configMap: {name: llmproxy}
        # It outlives the container, but not the pod: see docs/deployment.md.
        - name: data
          emptyDir: {}
