# @package strategy
loss_aggregation: sum
