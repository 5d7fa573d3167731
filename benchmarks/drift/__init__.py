"""Run it as `python -m benchmarks.drift`."""
