# @package strategy
bucket_cap_mb: 25
