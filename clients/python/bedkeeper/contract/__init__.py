"""What the client and the servers must agree on. Besides `api` and `errors`, a server imports only this."""
