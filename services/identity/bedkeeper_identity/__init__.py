"""The identity service: users, tokens and revocations."""
