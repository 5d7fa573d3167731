defaults:
  - strategy: ring
  # Stock DDP cannot weigh the ranks, so strategy=ddp is refused. strategy/aggregation=mean
  # computes what it would.
  - override strategy/aggregation: weighted
  - _self_

seed: 0

data:
  path: null # a UTF-8 file, with blank lines between its texts; null takes the Python manual
  max_length: 128 # tokens to predict in one text; a longer one is cut into several
  validation_size: 32 # texts, but at most a tenth of all
  batch_size: 2 # for each rank

model:
  name: distilbert/distilgpt2 # a causal language model on the Hugging Face Hub, or its folder
  dropout: true
  learning_rate: 1e-4

trainer:
  _target_: lightning.Trainer
  strategy: ${strategy}
  accelerator: cpu
  devices: 2
  max_steps: 24
  max_epochs: 1 # without it, the progress bar counts batches against max_steps
  accumulate_grad_batches: 2
  precision: 32-true
  gradient_clip_val: 1.0
  val_check_interval: 0.5
  num_sanity_val_steps: 0
  log_every_n_steps: 1
  enable_checkpointing: false # train.py saves the model, at the end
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
    dir: outputs/finetune/${now:%Y-%m-%d_%H-%M-%S}
  sweep:
    dir: ${hydra.run.dir}
  job_logging:
    root:
      level: WARNING # at INFO, every request to the Hub is printed
