"""Sends a trace to an OpenAI-compatible address with made-up text, and measures the replies."""
