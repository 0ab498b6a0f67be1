-- Users' SQL cannot read this table, and no view may: see store/db/sql_worker.c.
-- A revoked token keeps its row, so that revoking the last one does not open the server to everyone.
CREATE TABLE access_token_rows (
  hash       BLOB PRIMARY KEY,  -- the token's SHA-256
  name       TEXT NOT NULL,
  access     TEXT NOT NULL,     -- read or write
  created_at TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%fZ')),
  revoked_at TEXT
) WITHOUT ROWID;
CREATE UNIQUE INDEX live_tokens ON access_token_rows (name) WHERE revoked_at IS NULL;

-- Requests that came with an Idempotency-Key.
CREATE TABLE retry_rows (
  key     BLOB PRIMARY KEY,     -- the SHA-256 of the actor and the key
  request BLOB NOT NULL,        -- the same of the method, the URL and the start of the body
  since   INTEGER NOT NULL DEFAULT (unixepoch()),
  run     INTEGER,
  body    BLOB,                 -- the same of the whole body; with the next two, NULL until it is answered
  status  INTEGER,
  answer  BLOB
);
CREATE INDEX retries_by_age ON retry_rows (since);

CREATE INDEX unfinished_runs ON run_rows (id) WHERE status = 'running';
