"""Run it as `python -m benchmarks.setup_time`."""
