"""Moves bytes between clients and endpoints, as the dispatcher orders. It knows no fleet, queue or limit."""
