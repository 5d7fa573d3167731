"""Run it as `python -m benchmarks.recovery`."""
