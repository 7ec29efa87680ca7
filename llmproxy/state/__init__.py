"""What outlives a request: sessions, the owners of stored responses, and what replicas tell each other."""
