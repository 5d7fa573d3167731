seed: 0
epochs: 20
batch_size: 48 # over all ranks, so that the result does not depend on their number
accumulate: 2 # batches for each optimizer step
learning_rate: 0.01
resume: null # the path of a last.ckpt

fabric:
  _target_: lightning.Fabric
  accelerator: cpu
  devices: 2
  strategy:
    _target_: lightning_ringstrategy.FabricRingStrategy
    loss_aggregation: mean
    compression: null
    transport: null

hydra:
  run:
    dir: outputs/fabric/${now:%Y-%m-%d_%H-%M-%S}
