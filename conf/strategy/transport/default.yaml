# @package strategy
transport: null # takes LIGHTNING_RING_TRANSPORT, else auto
