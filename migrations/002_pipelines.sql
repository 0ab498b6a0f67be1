-- Named lists of passes. Runs cite these rows, so none is ever changed or deleted.
CREATE TABLE pipeline_rows (
  name       TEXT NOT NULL,
  version    INTEGER NOT NULL,
  passes     TEXT,              -- JSON with sorted keys; NULL in a version that retires the name
  hash       TEXT,              -- the SHA-256 of `passes`
  actor      TEXT NOT NULL,
  message    TEXT,
  created_at TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%fZ')),
  PRIMARY KEY (name, version)
);

CREATE VIEW pipelines AS
SELECT name, version, passes, hash, actor, message, created_at FROM pipeline_rows;

CREATE VIEW pipeline_runs AS
SELECT id AS run, graph, json_extract(request, '$.pipeline.name') AS pipeline,
       json_extract(request, '$.pipeline.version') AS version, json_extract(request, '$.pipeline.hash') AS hash, status
FROM run_rows WHERE json_type(request, '$.pipeline') = 'object';
