"""Metrics, logs and the record of recent decisions."""
