"""A regular package, because textfsm installs one of this name, which would outrank a namespace package."""
