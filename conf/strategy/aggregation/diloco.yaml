# @package strategy
loss_aggregation:
  _target_: lightning_ringstrategy.LocalSGD
  average_every: 500
  overlap: 0
  warm_up: 0
  outer_lr: 0.7
  outer_momentum: 0.9
