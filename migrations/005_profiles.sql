-- Profiles, and the measurements that passes used.

-- A version has at most one profile. Version 0 has the one that a fork inherits from before the forked version.
CREATE TABLE profile_rows (
  graph   INTEGER NOT NULL,
  version INTEGER NOT NULL,
  run     INTEGER NOT NULL,  -- that made it
  samples INTEGER NOT NULL,
  hash    BLOB NOT NULL,     -- a SHA-256 over `run`, `samples`, and its rows in the next two tables
  PRIMARY KEY (graph, version)
) WITHOUT ROWID;

CREATE TABLE profile_node_rows (
  graph        INTEGER NOT NULL,
  version      INTEGER NOT NULL,
  node         INTEGER NOT NULL,
  name         TEXT NOT NULL,
  op           TEXT NOT NULL,
  duration_us  REAL,
  flops        INTEGER,
  output_bytes INTEGER,
  min          REAL,
  max          REAL,
  not_finite   INTEGER,
  PRIMARY KEY (graph, version, node)
) WITHOUT ROWID;

-- A profile refers to its statistics at position 0, and to its inputs from position 1.
CREATE TABLE profile_reference_rows (
  graph    INTEGER NOT NULL,
  version  INTEGER NOT NULL,
  position INTEGER NOT NULL,
  hash     BLOB NOT NULL,    -- in profile_blob_rows
  PRIMARY KEY (graph, version, position)
) WITHOUT ROWID;

-- What the pass that made a version read from a profile, and the nodes that its search kept.
CREATE TABLE measurement_rows (
  graph   INTEGER NOT NULL,
  version INTEGER NOT NULL,
  hash    BLOB NOT NULL,     -- in profile_blob_rows; the report of the version's run has it too
  PRIMARY KEY (graph, version)
) WITHOUT ROWID;

-- Inputs, statistics and measurements under their SHA-256, shared by all graphs.
CREATE TABLE profile_blob_rows (
  id   INTEGER PRIMARY KEY,
  hash BLOB NOT NULL UNIQUE,
  data BLOB NOT NULL
);

INSERT INTO sqlite_stat1 VALUES
  ('profile_rows', 'profile_rows', '4000000 4 1'),
  ('profile_node_rows', 'profile_node_rows', '4000000000 400000 100000 1');
ANALYZE sqlite_schema;

CREATE VIEW profiles AS
SELECT g.name AS graph, n.version, n.node, n.name, n.op, n.duration_us, n.flops, n.output_bytes, n.min, n.max,
       n.not_finite, p.samples, p.run
FROM graph_rows g JOIN profile_node_rows n ON n.graph = g.id
CROSS JOIN profile_rows p ON p.graph = n.graph AND p.version = n.version;
