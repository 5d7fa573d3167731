defaults:
  - strategy: ring
  - _self_

seed: 0
warm_up: 10 # steps that are not timed

data:
  path: null # a UTF-8 text file; null takes the Python manual
  batch_size: 8 # for each rank

model:
  context: 64
  width: 128
  heads: 4
  layers: 3
  learning_rate: 4e-3

trainer:
  _target_: lightning.Trainer
  strategy: ${strategy}
  accelerator: cpu
  devices: 2
  max_steps: 50
  max_epochs: 1
  gradient_clip_val: 1.0
  limit_val_batches: 8
  num_sanity_val_steps: 0
  logger: false
  enable_checkpointing: false
  enable_model_summary: false
  enable_progress_bar: false

hydra:
  searchpath:
    - pkg://lightning_ringstrategy.conf
  mode: MULTIRUN
  sweeper:
    params: # the same key on the command line replaces its line
      strategy.bucket_cap_mb: 0.25,25
      strategy.transport: shm,tcp
      strategy.topology: ring,bidirectional
  callbacks:
    report:
      _target_: __main__.Report
  sweep:
    dir: outputs/sweep/${now:%Y-%m-%d_%H-%M-%S}
