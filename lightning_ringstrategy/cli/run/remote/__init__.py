"""The agent that runs on each host.

Its source is sent over the connection, and imports nothing else of this package. So it starts at
once, and can report a host with another version of it, or none.
"""
