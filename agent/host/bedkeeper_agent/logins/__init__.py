"""The SSH server through which a lease's holder reaches its devices."""
