# Two keys that both flood the fleet, and should share it three to one:
#   python -m benchmarks.flood --shares benchmarks/two-keys.yaml --routers balanced
auth:
  keys:
    - {name: heavy, key: benchmark-heavy, weight: 3}
    - {name: light, key: benchmark-light, weight: 1}
