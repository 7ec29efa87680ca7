"""Says how many servers some recorded traffic needs. `sizing.py` has the steps, in order."""
