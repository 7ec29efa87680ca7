"""Keeps the responses of the Responses API, so that a conversation depends on no engine."""

from llmproxy.conversations.store import Conversations

__all__ = ["Conversations"]
