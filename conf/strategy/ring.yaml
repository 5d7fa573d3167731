defaults:
  - _self_
  - bucket: default
  - transport: default
  - topology: default
  - interfaces: default
  - compression: none
  - aggregation: mean

_target_: lightning_ringstrategy.RingStrategy

# For these five, null takes LIGHTNING_RING_<NAME>, else the default.
port_range: null # such as 29600-29700, for a firewall; any port by default
advertise: null # the name or address that peers dial, for a host behind NAT
trust_network: null # true lets hosts meet with no secret; false by default
timeout: null # seconds to wait for set-up and for a late rank; 30 minutes by default
peer_timeout: null # seconds to wait for a silent rank; 30 by default

batch_shares: null # auto, or a number for each rank such as [3, 3, 1], splits each batch by speed
min_ranks: null # a fit goes on, in the same processes, while this many ranks remain
shard_optimizer: false # the ranks of a host split the optimizer's work and state
keep_freed_memory: true # glibc keeps a CPU step's freed memory for the next
verify_every: 100 # steps between comparisons of the replicas; 0 for never
broadcast_buffers: true
log_stats: false # figures on communication go to the Trainer's logger
trace_path: null # a file for a Perfetto trace of all ranks
