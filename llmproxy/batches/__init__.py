"""Files and batch jobs. A job's lines are ordinary requests, so nothing here chooses an endpoint."""
