"""`serve --workers`: the process that was started is the dispatcher, and each worker is a relay."""
