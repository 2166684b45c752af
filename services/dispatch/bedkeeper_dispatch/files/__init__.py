"""A job's output and files: copying them from its gateway, keeping them in a folder, and serving them."""
