apiVersion: apps/v1
kind: Deployment
metadata:
  name: llmproxy
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    spec:
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: llmproxy}
      containers:
        - name: llmproxy
          args: [--state, "redis://llmproxy-valkey:6379"]
