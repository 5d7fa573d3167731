"""Follows Lightning's loops, so that a fit can be saved and continued at any step."""
