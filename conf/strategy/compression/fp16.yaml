# @package strategy
compression: fp16
