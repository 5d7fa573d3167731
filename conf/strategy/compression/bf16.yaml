# @package strategy
compression: bf16
