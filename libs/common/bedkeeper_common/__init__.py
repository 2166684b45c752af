"""What every service needs: start-up, auth, errors, database and telemetry. No domain rules."""
