# Stock DDP, for comparison.
_target_: lightning.pytorch.strategies.DDPStrategy
bucket_cap_mb: 25
