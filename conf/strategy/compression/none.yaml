# @package strategy
compression: null
