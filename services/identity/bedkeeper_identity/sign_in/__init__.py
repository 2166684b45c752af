"""Signing in through an OpenID Connect provider, and with a CI job's ID token."""
