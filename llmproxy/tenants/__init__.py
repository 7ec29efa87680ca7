"""What each client key has used, and what it may still use."""
