"""`serve --workers`: a supervisor that holds the port, and worker processes that each run a whole proxy."""
