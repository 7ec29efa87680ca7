"""The ways to start and stop a pool's back ends."""
