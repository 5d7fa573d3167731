# @package strategy
topology: bidirectional
