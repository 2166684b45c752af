"""The instrument broker, which runs on the host that instruments are plugged into."""
