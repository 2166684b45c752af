-- When a replica last knew that agents could announce themselves.
CREATE TABLE identity.listening (
    singleton boolean DEFAULT true CONSTRAINT one_listening_row PRIMARY KEY CONSTRAINT listening_is_single CHECK (singleton),
    noted_at timestamptz NOT NULL
);
INSERT INTO identity.listening (noted_at) VALUES (now());

-- The end of the last outage that found the agent present. Its silence counts from then.
ALTER TABLE identity.agents ADD COLUMN excused_at timestamptz;
