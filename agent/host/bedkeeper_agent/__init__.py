"""The agent: the one program on a lab host, and the way in to its devices."""
