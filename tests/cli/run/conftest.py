from running import network, shared_network, start  # noqa: F401
