"""Serial consoles: the agent stays connected to each, and keeps its output for whoever holds the device."""
