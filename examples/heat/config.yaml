defaults:
  - strategy: ring
  - _self_

seed: 0

# A second run, from the same start, takes this as its loss_aggregation. null leaves it out.
compare_with:
  _target_: lightning_ringstrategy.LossOnly
  average_every: 8

data:
  grid: 16 # cells along each side of the plate
  validation_size: 256
  batch_size: 16 # for each rank

model:
  patch: 4
  width: 64
  heads: 4
  layers: 3
  learning_rate: 5e-3
  physics_weight: 0.1

trainer:
  _target_: lightning.Trainer
  strategy: ${strategy}
  accelerator: cpu
  devices: 2
  max_steps: 1200
  max_epochs: 1 # without it, the progress bar counts batches against max_steps
  accumulate_grad_batches: 1
  precision: 32-true
  gradient_clip_val: 1.0
  val_check_interval: 0.1
  num_sanity_val_steps: 0
  log_every_n_steps: 1
  enable_checkpointing: false # train.py saves one for each run, at its end
  enable_model_summary: false
  logger:
    _target_: lightning.pytorch.loggers.CSVLogger
    save_dir: ${hydra:runtime.output_dir}
    name: ""
    version: logs
  callbacks:
    - _target_: lightning.pytorch.callbacks.TQDMProgressBar

hydra:
  searchpath:
    - pkg://lightning_ringstrategy.conf
  run:
    dir: outputs/heat/${now:%Y-%m-%d_%H-%M-%S}
  sweep:
    dir: ${hydra.run.dir}
