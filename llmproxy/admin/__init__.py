"""The admin listener: its API and the dashboard."""
