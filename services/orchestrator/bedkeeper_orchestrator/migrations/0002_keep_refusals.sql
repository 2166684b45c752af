-- An encoded google.rpc.Status. Such a row is no run. It takes the run's id, so that a late try cannot be stored.
ALTER TABLE orchestrator.runs ADD COLUMN refusal bytea;
