-- A retired key is no longer trusted. It is kept, as its tokens' records name it.
ALTER TABLE identity.signing_keys ADD COLUMN retired_at timestamptz;
