"""What the gateway remembers of each request."""
