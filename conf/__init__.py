"""Hydra config groups. Hydra searches `pkg://` only in a package that has this file."""
