"""Decides when a request may be scheduled: the pre-schedule contract and the wait queue."""
