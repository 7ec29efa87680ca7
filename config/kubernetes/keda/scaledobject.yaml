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
        # The peak of the requests queued or in flight, over all proxy replicas. Failing that, 1 if a request
        # came and went between two scrapes, which raises a counter or starts one. Failing that, 0.
        # Keep each 2m at two scrape intervals or more.
        query: |-
          max_over_time(sum(llmproxy_demand_requests{pool="default"})[2m:5s]) > 0
          or group(increase(llmproxy_queue_time_seconds_count{pool="default"}[2m]) > 0)
          or group(llmproxy_queue_time_seconds_count{pool="default"} > 0
            unless last_over_time(llmproxy_queue_time_seconds_count{pool="default"}[1h] offset 2m))
          or sum(llmproxy_demand_requests{pool="default"})
        threshold: "32"  # requests for each vLLM replica
        # A missing metric is an error. Read as zero, it would scale a busy pool down.
        ignoreNullValues: "false"
