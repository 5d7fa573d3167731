defaults: [{strategy: ring}, _self_]
hydra: {searchpath: [pkg://lightning_ringstrategy.conf]}

trainer:
  _target_: lightning.Trainer
  strategy: ${strategy}
  accelerator: cpu
  devices: 2
  max_epochs: 1
  logger: false
  enable_checkpointing: false
