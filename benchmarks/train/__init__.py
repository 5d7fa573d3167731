"""Run it as `python -m benchmarks.train`."""
