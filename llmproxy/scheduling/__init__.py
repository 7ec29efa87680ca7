"""Chooses an endpoint: filters narrow, weighted scorers rank. No I/O."""
