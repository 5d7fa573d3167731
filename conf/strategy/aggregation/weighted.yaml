# @package strategy
loss_aggregation: weighted
