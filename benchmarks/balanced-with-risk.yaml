# The `balanced` preset plus `load-variation-risk`:
#   python -m benchmarks.routing --workloads outside-bursts --routers balanced benchmarks/balanced-with-risk.yaml
scheduler:
  filters: [shed-when-saturated, context-length]
  scorers:
    - {type: session-affinity, weight: 2}
    - {type: prefill-cost, weight: 1}
    - {type: topology-locality, weight: 0.25}
    - {type: load-variation-risk, weight: 0.5}
