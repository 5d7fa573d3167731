"""How ranks start and end: environments, child ranks, Hydra's jobs and signals."""
