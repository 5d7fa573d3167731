"""Run it as `python -m benchmarks.loss`."""
