"""What a driver does in each state of a job. Each phase can be begun again after a crash."""
