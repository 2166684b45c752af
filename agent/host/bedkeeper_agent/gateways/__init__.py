"""The gateway of each bed that the agent serves."""
