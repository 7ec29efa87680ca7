"""Finishes a cut stream on another server. `protocol/resume` knows what to send, and this sends it."""
