defaults: [{strategy: ring}, _self_]
hydra: {searchpath: [pkg://lightning_ringstrategy.conf]}

samples: 3601
ckpt_path: last

trainer:
  _target_: lightning.Trainer
  strategy: ${strategy}
  accelerator: cpu
  max_epochs: 1
  max_steps: -1
  logger: false
  enable_checkpointing: false
  enable_progress_bar: false
  callbacks:
    - _target_: lightning_ringstrategy.EmergencyCheckpoint
      dirpath: checkpoints
