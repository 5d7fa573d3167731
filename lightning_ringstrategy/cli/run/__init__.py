"""`lightning-ring run`: starts a job on several hosts over ssh, and watches it."""
