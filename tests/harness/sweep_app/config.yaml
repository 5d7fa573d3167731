defaults: [{strategy: ring}, _self_]
hydra: {searchpath: [pkg://lightning_ringstrategy.conf]}

seed: 0
again: false # a second Trainer
note: null
file: null # a path, relative to where the app is started
fault: none # "PLACE-ACT-RANK"
job_name: ${hydra:job.name}

trainer:
  _target_: lightning.Trainer
  strategy: ${strategy}
  accelerator: cpu
  devices: 2
  max_epochs: 1
  logger: false
  enable_checkpointing: false
  enable_progress_bar: false
  enable_model_summary: false
