"""`llmproxy doctor`: tries once all that a config names, and changes none of it."""
