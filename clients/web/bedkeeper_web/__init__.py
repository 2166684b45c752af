"""The lab board: web pages that use only the public API, with the visitor's own token."""
