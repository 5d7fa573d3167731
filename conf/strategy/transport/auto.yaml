# @package strategy
transport: auto
