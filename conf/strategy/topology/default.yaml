# @package strategy
topology: null # takes LIGHTNING_RING_TOPOLOGY, else auto
