"""The Bedkeeper client."""
