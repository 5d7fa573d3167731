# @package strategy
loss_aggregation:
  _target_: lightning_ringstrategy.LocalSGD
  average_every: 16 # optimizer steps between two averages of a parameter
  overlap: null # steps until an average is applied; null takes 2
  warm_up: 50 # synchronous steps at the start
  outer_lr: 1.0
  outer_momentum: 0.0
