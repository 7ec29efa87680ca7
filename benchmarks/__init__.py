"""Benchmarks against simulated servers on loopback. They need Linux and requirements.txt."""
