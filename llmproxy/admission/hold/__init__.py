"""Holding: a request that could go now waits in the proxy, because the fleet does better if it does."""
