"""Decides when a request may be scheduled: pre-schedule plugins and the wait queue."""
