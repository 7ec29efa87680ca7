apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: llmproxy
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: llmproxy}
