# @package strategy
interfaces: null # takes LIGHTNING_RING_INTERFACES, else the fastest that works
