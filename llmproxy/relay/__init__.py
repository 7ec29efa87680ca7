"""Client-facing HTTP: routes, access, the handler and the relay."""
