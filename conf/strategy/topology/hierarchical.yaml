# @package strategy
topology: hierarchical
