seed: 0
steps: 200

stages: 2 # each holds some of the layers
replicas: 2 # of each stage, so there are stages x replicas ranks

schedule:
  _target_: torch.distributed.pipelining.Schedule1F1B # or ScheduleGPipe
  n_microbatches: 4

ring: # any of RingOptions; null takes LIGHTNING_RING_<NAME>, else the default
  transport: null
  timeout: null

data:
  path: null # a UTF-8 text file; null takes the Python manual
  batch_size: 32 # of all replicas together

model:
  context: 64
  width: 96
  heads: 4
  layers: 4

optimizer:
  _target_: torch.optim.AdamW
  lr: 3e-3

hydra:
  run:
    dir: outputs/pipeline/${now:%Y-%m-%d_%H-%M-%S}
  sweep:
    dir: ${hydra.run.dir}
