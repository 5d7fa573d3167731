# The options of `lightning-ring run`. With no hosts and no host file, the app runs here.
run:
  _target_: lightning_ringstrategy.cli.run.hydra_callback.RunOnHosts
  hosts: null # such as [a, b:2, c]
  hostfile: null
  ssh: ssh
  env: [] # NAME or NAME=VALUE, for every rank
  ignore_differences: false
