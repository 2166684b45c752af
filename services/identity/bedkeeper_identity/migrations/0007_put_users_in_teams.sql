ALTER TABLE identity.users ADD COLUMN teams text[] NOT NULL DEFAULT '{}';
