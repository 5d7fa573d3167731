# @package strategy
topology: auto
