"""What the worker does in each state of a job. Each phase is safe to restart after a crash."""
