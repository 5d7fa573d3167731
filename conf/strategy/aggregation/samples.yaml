# @package strategy
loss_aggregation: samples
