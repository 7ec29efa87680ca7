"""Wakes pools on demand and scales them down again, behind the pre-schedule contract.

Requests come in through `plugin`. The app starts, reloads and stops the package through `lifecycle`.
"""
