"""Run it as `python -m benchmarks.faults`."""
