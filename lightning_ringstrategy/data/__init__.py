"""Which rank gets which samples."""
