"""Wakes pools on demand and scales them down again, behind the pre-schedule contract."""
