"""The calls on each kind of thing in a lab, such as `Client.jobs` and `Client.users`."""
