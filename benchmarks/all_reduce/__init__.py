"""Run it as `python -m benchmarks.all_reduce`."""
