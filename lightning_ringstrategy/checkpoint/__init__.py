"""The checkpoint format, its files, and finding a job's newest."""
