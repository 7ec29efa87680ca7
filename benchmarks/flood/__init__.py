"""Measures what a batch job with many open requests does to other users of the fleet."""
