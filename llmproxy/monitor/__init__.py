"""Polls every endpoint's health, models and metrics into the fleet."""
