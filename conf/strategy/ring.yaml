defaults:
  - _self_
  - bucket: default
  - transport: default
  - topology: default
  - aggregation: mean
  - mount@_global_.strategy: once

_target_: lightning_ringstrategy.RingStrategy

# The groups write to the top-level `strategy`, which normally replaces these four lines. When this
# file is mounted elsewhere, as by `strategy@trainer.strategy`, they fetch the groups' values.
bucket_cap_mb: ${strategy.bucket_cap_mb}
transport: ${strategy.transport}
topology: ${strategy.topology}
loss_aggregation: ${strategy.loss_aggregation}

timeout: null # seconds; null takes LIGHTNING_RING_TIMEOUT, else 30 minutes
broadcast_buffers: true
