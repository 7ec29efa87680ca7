listen: 0.0.0.0:8080
# A proxy that drains then stops listening, so that nginx gives new requests to the other.
reuse_port: true
pools:
  default:
    discovery:
      # Compose gives the name one address for each container.
      - {type: dns, name: replica, port: 8080, record: A, refresh: 2s}
