listen: 0.0.0.0:8080
pools:
  default:
    discovery:
      - {type: kubernetes, selector: app=vllm, ports: [8000]}
    # With no activator the proxy only holds requests, and KEDA does the scaling.
    pre_schedule: {type: scale-from-zero, wait: 10m}
models:
  # The name that vLLM serves. A pool with no pods cannot list its models, so it is given here.
  llama: {pool: default}
