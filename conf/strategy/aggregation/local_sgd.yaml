# @package strategy
loss_aggregation:
  _target_: lightning_ringstrategy.LocalSGD
  average_every: 16 # optimizer steps between two averages of a parameter
  overlap: 1 # steps until an average is applied
  warm_up: 100 # synchronous steps at the start
  outer_lr: 1.0
  outer_momentum: 0.4
