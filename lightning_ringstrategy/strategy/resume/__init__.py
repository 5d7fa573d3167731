"""Checkpoints that continue a run exactly: what they hold, and how they are kept and found."""
