"""Run it as `python -m benchmarks.shares`."""
