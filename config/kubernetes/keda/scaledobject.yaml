apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: vllm
spec:
  scaleTargetRef:
    name: vllm  # your vLLM Deployment
  minReplicaCount: 0
  maxReplicaCount: 4
  pollingInterval: 5
  cooldownPeriod: 900
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus.monitoring.svc:9090  # a Prometheus that scrapes the proxy
        # Queued plus in flight, over all proxy replicas.
        query: sum(llmproxy_demand_requests{pool="default"})
        threshold: "32"  # requests for each vLLM replica
        # A missing metric is an error. Read as zero, it would scale a busy pool down.
        ignoreNullValues: "false"
