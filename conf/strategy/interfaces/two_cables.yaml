# @package strategy
# Both carry each call together. For other names or subnets: 'strategy.interfaces=[en1,10.0.2.0/24]'
interfaces: [eth0, eth1]
