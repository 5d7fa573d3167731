defaults: [{strategy: ring}, _self_]
hydra: {searchpath: [pkg://lightning_ringstrategy.conf]}

trainer:
  _target_: lightning.Trainer
  strategy: ${strategy}
  accelerator: cpu
  devices: 2
  max_epochs: 3
  logger: false
  enable_checkpointing: false
  enable_progress_bar: false
  enable_model_summary: false
  callbacks:
    - _target_: lightning_ringstrategy.EmergencyCheckpoint
      dirpath: saved/${oc.env:RANK} # as if no two ranks shared a file system
    - ${oc.select:mishap,{_target_:lightning.Callback}}
