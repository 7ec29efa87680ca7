"""Builds the parts from the config, and starts, reloads and stops them."""
