"""The `lightning-ring` command."""
