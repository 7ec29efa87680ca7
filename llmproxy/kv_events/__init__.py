"""Follows engines' KV events over ZeroMQ. Only `follower` can be imported without the `events` extra."""
