# @package strategy
loss_aggregation: mean
