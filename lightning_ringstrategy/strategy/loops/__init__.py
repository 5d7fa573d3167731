"""Our subclasses of Lightning's loops and connectors. Only they use its private names."""
