# @package strategy
transport: tcp
