listen: 0.0.0.0:8080
pools:
  default:
    discovery:
      - {type: kubernetes, selector: app=vllm, ports: [8000]}  # in the proxy's own namespace
