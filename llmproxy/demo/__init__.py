"""`llmproxy demo`: a simulated fleet, the proxy and some traffic, in one process."""
