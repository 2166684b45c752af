"""How calls travel: channels, retries and tracing."""
