"""Recordings of traffic: making them, replaying them, and planning a fleet from them."""
