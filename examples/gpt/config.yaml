defaults:
  - strategy: ring
  - _self_

seed: 0

checkpoint_dir: null # a folder on each host, for checkpoints during the run
checkpoint_every: 100 # steps; the ring also saves there on SIGTERM, and when a rank is lost
ckpt_path: null # a checkpoint to resume from; `last` takes this job's furthest, if it has any

data:
  path: null # a UTF-8 text file; null takes the Python manual
  batch_size: 12 # for each rank

model:
  context: 64
  width: 128
  heads: 4
  layers: 3
  learning_rate: 4e-3

sample:
  length: 600
  temperature: 0.7 # 0 always takes the likeliest character

trainer:
  _target_: lightning.Trainer
  strategy: ${strategy}
  accelerator: cpu
  devices: 2
  max_steps: 1000
  max_epochs: 1000 # one is enough, unless the run resumes on more ranks or with more steps
  accumulate_grad_batches: 1
  precision: 32-true
  gradient_clip_val: 1.0
  val_check_interval: 0.1
  num_sanity_val_steps: 0
  log_every_n_steps: 1
  enable_checkpointing: false # train.py saves one at the end, and more with checkpoint_dir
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
    dir: outputs/gpt/${now:%Y-%m-%d_%H-%M-%S}
  sweep:
    dir: ${hydra.run.dir}
