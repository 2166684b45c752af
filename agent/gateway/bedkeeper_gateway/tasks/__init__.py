"""Running one task: staging it, isolating it, launching it at most once, and reading its report."""
