# @package strategy
compression: int4
