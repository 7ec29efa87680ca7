"""Measures throughput and fairness under agents whose histories outgrow the fleet's caches."""
