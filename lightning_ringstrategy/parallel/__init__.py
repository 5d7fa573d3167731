"""Gradients and losses across ranks, on any process group and with no Lightning."""
