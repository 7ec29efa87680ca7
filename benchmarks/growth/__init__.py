"""Measures how the proxy's cost grows with endpoints, streams, sessions, prompt size and load."""
