"""The bedkeeperd launcher."""
