-- An account is never known by its name, which its owner may be able to choose.
CREATE TABLE identity.accounts (
    issuer text,
    subject text,
    user_name text COLLATE "C" NOT NULL
        CONSTRAINT one_account_per_user UNIQUE CONSTRAINT account_has_a_user REFERENCES identity.users,
    CONSTRAINT one_user_per_account PRIMARY KEY (issuer, subject)
);

-- The token's record says whose a sign-in is, when it ends, and whether it is revoked.
CREATE TABLE identity.sign_ins (
    token_id uuid CONSTRAINT one_sign_in_per_token PRIMARY KEY
        CONSTRAINT sign_in_has_a_token REFERENCES identity.tokens ON DELETE CASCADE,
    secret_digest bytea NOT NULL CONSTRAINT one_sign_in_per_secret UNIQUE,
    issuer text NOT NULL,
    subject text NOT NULL,
    -- Null for a person.
    ci_rule text,
    -- The provider's, encrypted with a key that only the secret gives.
    refresh_token bytea,
    -- One replica is asking the provider, which may end a grant whose refresh token it sees twice.
    asking_until timestamptz
);
