"""What outlives a request: sessions and the owners of stored responses."""
