# @package strategy
compression: int8
