"""Reads a lab's own files into beds. This runs on the user's machine, so that the files' passwords stay there."""
