"""Set-up: the store, the rendezvous, and finding the way between hosts."""
