"""Sources of endpoints. Each yields its full set whenever that changes."""
