ALTER TABLE identity.users ADD COLUMN acts_for text[] NOT NULL DEFAULT '{}';
