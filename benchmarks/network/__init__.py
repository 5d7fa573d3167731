"""Run it as `python -m benchmarks.network`."""
