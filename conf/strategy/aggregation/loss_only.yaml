# @package strategy
loss_aggregation:
  _target_: lightning_ringstrategy.LossOnly
  average_every: 8 # optimizer steps between averages of the parameters
