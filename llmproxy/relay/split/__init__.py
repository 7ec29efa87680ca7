"""Runs a request's prefill on another server. `protocol/split` knows what to send, and this sends it."""
