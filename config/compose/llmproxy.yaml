listen: 0.0.0.0:8080
pools:
  default:
    discovery:
      # Compose gives the name one address for each container.
      - {type: dns, name: replica, port: 8080, record: A, refresh: 2s}
