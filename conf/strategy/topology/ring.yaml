# @package strategy
topology: ring
