"""The key prefixes that several services must agree on. To the lease service a key is otherwise opaque."""

BED = "bed/"
SHARED = "shared/"
ADDRESS = "ip/"
LOCK = "lock/"
