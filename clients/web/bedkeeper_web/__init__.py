"""The lab board: web pages that use only the public API, with the user's own token."""
