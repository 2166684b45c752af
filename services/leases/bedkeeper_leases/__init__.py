"""The lease service: who holds which key."""
