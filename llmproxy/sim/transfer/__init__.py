"""Prefill on one simulated server and decode on another.

The two talk over a side channel, which is plain HTTP here. No KV crosses it, only what the decode server
needs in order to take the right time and to know whether it got the right blocks.
"""
