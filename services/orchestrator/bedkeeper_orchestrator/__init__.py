"""The orchestrator: runs workflows across the other services and keeps their records."""
