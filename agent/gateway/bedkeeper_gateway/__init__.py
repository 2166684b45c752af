"""The lab gateway, which runs on a bed's jump host."""

# Certificates of its behaviour name this. Raise it whenever what the journal or the results prove may have changed.
VERSION = "1.0.0"
