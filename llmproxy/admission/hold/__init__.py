"""Decides when a request should wait in the proxy rather than in an engine. It has no I/O and no clock."""
