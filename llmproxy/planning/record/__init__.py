"""Writes a trace of the requests that a gateway serves. `recording.py` is its entry point."""
