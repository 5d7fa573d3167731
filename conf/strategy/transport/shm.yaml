# @package strategy
transport: shm
