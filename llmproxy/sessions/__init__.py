"""Where a conversation lives, and who owns a stored response."""

from llmproxy.sessions.table import Binding, Entry, EntryId, Kind, Sessions, state_key

__all__ = ["Binding", "Entry", "EntryId", "Kind", "Sessions", "state_key"]
