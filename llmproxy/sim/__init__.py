"""A simulated vLLM server for the demo, tests and benchmarks."""
