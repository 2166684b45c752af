"""A private PostgreSQL cluster, run from the machine's own programs."""
