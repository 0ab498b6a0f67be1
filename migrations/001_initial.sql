-- The tables end in _rows. Query the views at the end, which are the stable interface.
--
-- The unit of change is the node. Each state of a node is one row, alive from version `born` until version
-- `died`, and the node's incoming edges and its tensors are rows that share its (graph, id, born).
-- A row that is still alive has died = 2147483647.

CREATE TABLE graph_rows (
  id         INTEGER PRIMARY KEY AUTOINCREMENT,
  name       TEXT NOT NULL UNIQUE,
  head       INTEGER NOT NULL,
  next_node  INTEGER NOT NULL,
  next_scope INTEGER NOT NULL
);

CREATE TABLE run_rows (
  id          INTEGER PRIMARY KEY,
  graph       TEXT NOT NULL,  -- by name, since a run outlives its graph
  request     TEXT NOT NULL,
  status      TEXT NOT NULL,  -- committed, unchanged, dry-run, failed or deleted
  error       TEXT,
  actor       TEXT NOT NULL,
  created_at  TEXT NOT NULL,
  duration_ms REAL NOT NULL,
  build       TEXT NOT NULL,
  version     INTEGER,        -- the head afterwards
  report      TEXT,
  hash        TEXT            -- a SHA-256 over the other columns
);
CREATE INDEX runs_by_graph ON run_rows (graph);

CREATE TABLE version_rows (
  graph       INTEGER NOT NULL,
  version     INTEGER NOT NULL,
  pass        TEXT NOT NULL,
  params      TEXT NOT NULL,
  actor       TEXT NOT NULL,
  message     TEXT,
  created_at  TEXT NOT NULL,
  run         INTEGER NOT NULL,
  nodes       INTEGER NOT NULL,
  duration_ms REAL NOT NULL,
  hash        TEXT NOT NULL,
  next_node   INTEGER,  -- of a version that a pass made: the first ids that the pass could give out
  next_scope  INTEGER,
  PRIMARY KEY (graph, version)
) WITHOUT ROWID;

CREATE TABLE scope_rows (
  graph    INTEGER NOT NULL,
  born     INTEGER NOT NULL,
  id       INTEGER NOT NULL,
  owner    INTEGER,
  slot     TEXT,
  position INTEGER NOT NULL,
  attrs    TEXT NOT NULL,
  died     INTEGER NOT NULL DEFAULT 2147483647,
  PRIMARY KEY (graph, id, born)
) WITHOUT ROWID;
-- With these, a diff reads only the scopes that changed.
CREATE INDEX scopes_by_birth ON scope_rows (graph, born);
CREATE INDEX scopes_by_death ON scope_rows (graph, died) WHERE died < 2147483647;

CREATE TABLE node_rows (
  graph    INTEGER NOT NULL,
  born     INTEGER NOT NULL,
  id       INTEGER NOT NULL,
  died     INTEGER NOT NULL DEFAULT 2147483647,
  scope    INTEGER NOT NULL,
  position INTEGER NOT NULL,
  name     TEXT NOT NULL,
  op       TEXT NOT NULL,
  domain   TEXT NOT NULL,
  operands INTEGER NOT NULL,  -- an omitted one has no edge
  attrs    TEXT NOT NULL,
  marks    TEXT,
  notes    BLOB,              -- the NodeProto's other fields, such as its doc string
  PRIMARY KEY (graph, id, born)
) WITHOUT ROWID;

CREATE TABLE edge_rows (
  graph    INTEGER NOT NULL,
  born     INTEGER NOT NULL,
  dst      INTEGER NOT NULL,
  dst_port INTEGER NOT NULL,
  src      INTEGER NOT NULL,
  src_port INTEGER NOT NULL,  -- -1 for a control edge
  capture  INTEGER,           -- the Data node in a body of dst that the edge feeds
  info     TEXT,
  PRIMARY KEY (graph, dst, born, dst_port)
) WITHOUT ROWID;
CREATE INDEX edges_by_source ON edge_rows (graph, src);

CREATE TABLE tensor_rows (
  graph  INTEGER NOT NULL,
  born   INTEGER NOT NULL,
  node   INTEGER NOT NULL,
  port   INTEGER NOT NULL,
  name   TEXT NOT NULL,
  dtype  TEXT,
  shape  TEXT,
  layout TEXT,
  bytes  INTEGER,
  listed INTEGER NOT NULL,
  info   TEXT,                -- all that is known of it, where dtype and shape are not all
  PRIMARY KEY (graph, node, born, port)
) WITHOUT ROWID;

CREATE TABLE change_rows (
  graph   INTEGER NOT NULL,
  version INTEGER NOT NULL,
  node    INTEGER NOT NULL,
  change  TEXT NOT NULL,      -- added, changed or removed
  rule    TEXT,
  PRIMARY KEY (graph, version, node)
) WITHOUT ROWID;

CREATE TABLE origin_rows (
  graph     INTEGER NOT NULL,
  version   INTEGER NOT NULL,
  node      INTEGER NOT NULL,
  from_node INTEGER NOT NULL,
  PRIMARY KEY (graph, version, node, from_node)
) WITHOUT ROWID;

-- Weights, in pieces of at most 1 MiB under their SHA-256, shared by all graphs.
CREATE TABLE chunk_rows (
  id   INTEGER PRIMARY KEY,
  hash BLOB NOT NULL UNIQUE,
  data BLOB NOT NULL
);

-- Chunks that no version may refer to, but that a request still needs: those that it wrote ahead of its commit,
-- or those of a deleted graph that it is reading.
CREATE TABLE held_chunk_rows (
  hash   BLOB NOT NULL,
  holder INTEGER NOT NULL,
  is_new INTEGER NOT NULL,  -- only the holder has ever needed it, and takes it back if it fails
  PRIMARY KEY (hash, holder)
) WITHOUT ROWID;

-- Without statistics SQLite takes `graph = ?` to pick about ten rows, and joins the views in quadratic time. These
-- never need updating: the rows in all, then those for each longer key. The totals are high, so that it never
-- thinks a whole table cheap enough to read into a Bloom filter.
ANALYZE sqlite_schema;
INSERT INTO sqlite_stat1 VALUES
  ('graph_rows', 'sqlite_autoindex_graph_rows_1', '1000000 1'),
  ('version_rows', 'version_rows', '20000000 20 1'),
  ('run_rows', 'runs_by_graph', '20000000 20'),
  ('scope_rows', 'scope_rows', '1000000000 1000 1 1'),
  ('scope_rows', 'scopes_by_birth', '1000000000 1000 200'),
  ('node_rows', 'node_rows', '50000000000 50000 2 1'),
  ('edge_rows', 'edge_rows', '80000000000 80000 3 2 1'),
  ('edge_rows', 'edges_by_source', '80000000000 80000 3'),
  ('tensor_rows', 'tensor_rows', '50000000000 50000 2 1 1'),
  ('change_rows', 'change_rows', '80000000000 80000 4000 1'),
  ('origin_rows', 'origin_rows', '30000000000 30000 2000 2 1');
ANALYZE sqlite_schema;

CREATE VIEW history AS
SELECT g.name AS graph, v.version, v.pass, v.params, v.actor, v.created_at, v.hash, v.message, v.run,
       v.nodes, v.duration_ms
FROM graph_rows g JOIN version_rows v ON v.graph = g.id;

CREATE VIEW graphs AS
SELECT g.name, g.head AS version, v.nodes, v.pass, v.actor, v.created_at AS updated_at
FROM graph_rows g JOIN version_rows v ON v.graph = g.id AND v.version = g.head;

CREATE VIEW runs AS
SELECT id, graph, request, status, error, actor, duration_ms, build, created_at, version, report, hash
FROM run_rows;

CREATE VIEW nodes AS
SELECT g.name AS graph, n.id, n.scope, n.name, n.op, n.domain, n.attrs, n.marks, n.position
FROM graph_rows g JOIN node_rows n ON n.graph = g.id AND n.died = 2147483647;

CREATE VIEW nodes_at AS
SELECT g.name AS graph, v.version, n.id, n.scope, n.name, n.op, n.domain, n.attrs, n.marks, n.position
FROM graph_rows g JOIN version_rows v ON v.graph = g.id
JOIN node_rows n ON n.graph = g.id AND n.born <= v.version AND v.version < n.died;

CREATE VIEW edges AS
SELECT g.name AS graph, e.src, e.src_port, e.dst, iif(e.src_port < 0, -1, e.dst_port) AS dst_port,
       iif(e.src_port < 0, 'control', 'data') AS kind, e.capture, e.info
FROM graph_rows g JOIN edge_rows e ON e.graph = g.id
CROSS JOIN node_rows n ON n.graph = e.graph AND n.id = e.dst AND n.born = e.born AND n.died = 2147483647;

CREATE VIEW edges_at AS
SELECT g.name AS graph, v.version, e.src, e.src_port, e.dst, iif(e.src_port < 0, -1, e.dst_port) AS dst_port,
       iif(e.src_port < 0, 'control', 'data') AS kind, e.capture, e.info
FROM graph_rows g JOIN version_rows v ON v.graph = g.id
JOIN edge_rows e ON e.graph = g.id AND e.born <= v.version
CROSS JOIN node_rows n ON n.graph = e.graph AND n.id = e.dst AND n.born = e.born AND v.version < n.died;

CREATE VIEW tensors AS
SELECT g.name AS graph, t.node, t.port, t.name, t.dtype, t.shape, t.layout, t.bytes, t.info
FROM graph_rows g JOIN tensor_rows t ON t.graph = g.id
CROSS JOIN node_rows n ON n.graph = t.graph AND n.id = t.node AND n.born = t.born AND n.died = 2147483647;

CREATE VIEW tensors_at AS
SELECT g.name AS graph, v.version, t.node, t.port, t.name, t.dtype, t.shape, t.layout, t.bytes, t.info
FROM graph_rows g JOIN version_rows v ON v.graph = g.id
JOIN tensor_rows t ON t.graph = g.id AND t.born <= v.version
CROSS JOIN node_rows n ON n.graph = t.graph AND n.id = t.node AND n.born = t.born AND v.version < n.died;

CREATE VIEW scopes AS
SELECT g.name AS graph, s.id, s.owner, s.slot, s.attrs
FROM graph_rows g JOIN scope_rows s ON s.graph = g.id AND s.died = 2147483647;

CREATE VIEW scopes_at AS
SELECT g.name AS graph, v.version, s.id, s.owner, s.slot, s.attrs
FROM graph_rows g JOIN version_rows v ON v.graph = g.id
JOIN scope_rows s ON s.graph = g.id AND s.born <= v.version AND v.version < s.died;

CREATE VIEW changes AS
SELECT g.name AS graph, v.version, v.pass, c.rule, c.change, c.node, n.name, n.op
FROM graph_rows g JOIN version_rows v ON v.graph = g.id
CROSS JOIN change_rows c ON c.graph = g.id AND c.version = v.version
CROSS JOIN node_rows n ON n.graph = g.id AND n.id = c.node AND n.born <= c.version
                      AND iif(c.change = 'removed', n.died, n.born) = c.version;

-- Each tensor whose dtype, shape or layout differs from that of its node's previous state.
CREATE VIEW tensor_changes AS
SELECT g.name AS graph, v.version, v.pass, n.id AS node, n.name, t.port, was.dtype AS old_dtype, t.dtype,
       was.shape AS old_shape, t.shape, was.layout AS old_layout, t.layout
FROM graph_rows g
CROSS JOIN node_rows n ON n.graph = g.id
CROSS JOIN tensor_rows t ON t.graph = n.graph AND t.node = n.id AND t.born = n.born
CROSS JOIN tensor_rows was ON was.graph = n.graph AND was.node = n.id AND was.port = t.port
  AND was.born = (SELECT max(born) FROM node_rows WHERE graph = n.graph AND id = n.id AND born < n.born)
CROSS JOIN version_rows v ON v.graph = n.graph AND v.version = n.born
WHERE (was.dtype, was.shape, was.layout) IS NOT (t.dtype, t.shape, t.layout);

CREATE VIEW origins AS
SELECT g.name AS graph, o.version, o.node, o.from_node
FROM graph_rows g JOIN origin_rows o ON o.graph = g.id;

-- What each version was made from: the one before it, the `base` of a submit, the version that a revert went back
-- to, or the one that was forked. A deleted graph is no parent, nor is a later one that took its name.
CREATE VIEW parent_rows AS
SELECT v.graph, v.version, v.pass = 'submit' OR json_type(v.params, '$.stage_file') IS NOT NULL AS is_file,
       iif(v.version > 1, v.graph,
           (SELECT g.id FROM graph_rows g
            JOIN version_rows first ON first.graph = g.id AND first.version = 1 AND first.run < v.run
            WHERE g.name = json_extract(v.params, '$.graph'))) AS parent_graph,
       coalesce(CASE WHEN v.pass IN ('revert', 'fork') THEN json_extract(v.params, '$.version')
                     WHEN v.pass = 'submit' THEN json_extract(v.params, '$.base') END,
                v.version - 1) AS parent_version
FROM version_rows v;

-- A fork's nodes keep their ids, so their changes go on in the graph that it was forked from.
CREATE VIEW blame AS
SELECT g.name AS graph, c.node, n.name, n.op, home.name AS in_graph, v.version, c.change, v.pass, c.rule, v.actor,
       v.created_at, v.message, v.run
FROM graph_rows g
CROSS JOIN json_each((
  WITH RECURSIVE line (graph, version) AS (
    SELECT g.id, g.head
    UNION ALL
    SELECT p.parent_graph, p.parent_version FROM line JOIN parent_rows p ON p.graph = line.graph AND p.version = 1
    WHERE p.parent_graph IS NOT NULL)
  SELECT json_group_object(CAST(graph AS TEXT), version) FROM line)) line
CROSS JOIN graph_rows home ON home.id = CAST(line.key AS INTEGER)
CROSS JOIN node_rows n ON n.graph = home.id
CROSS JOIN change_rows c ON c.graph = n.graph AND c.node = n.id AND c.version IN (n.born, n.died)
                        AND (c.version = n.born OR c.change = 'removed') AND +c.version <= line.value
CROSS JOIN version_rows v ON v.graph = c.graph AND v.version = c.version
WHERE home.id = g.id OR EXISTS (SELECT 1 FROM node_rows own WHERE own.graph = g.id AND own.id = n.id);

-- The submitted nodes that each state of a node came from. The trail leads from a state to the states of its
-- origins, and to the node's own state in the parent version; it ends where a file brought a node in. The walk is a
-- subquery, not a join, so that SQLite makes it only for the nodes that a query asks about.
CREATE VIEW source_rows AS
SELECT g.name AS graph, n.born, n.died, n.id AS node, n.name, n.op, home.name AS source_graph,
       s.born AS source_version, s.id AS source_node, s.name AS source_name, s.op AS source_op,
       (SELECT t.name FROM tensor_rows t
        WHERE t.graph = s.graph AND t.node = s.id AND t.born = s.born AND t.port = 0) AS source_tensor
FROM graph_rows g
CROSS JOIN node_rows n ON n.graph = g.id
CROSS JOIN json_each((
  WITH RECURSIVE trail (graph, node, born, is_end) AS (
    SELECT n.graph, n.id, n.born, 0
    UNION
    SELECT t.graph, o.from_node,
           (SELECT max(born) FROM node_rows WHERE graph = t.graph AND id = o.from_node AND born < t.born), 0
    FROM trail t CROSS JOIN origin_rows o ON o.graph = t.graph AND o.version = t.born AND o.node = t.node
    UNION
    SELECT iif(earlier.born, earlier.graph, t.graph), t.node, coalesce(earlier.born, t.born), earlier.born IS NULL
    FROM trail t CROSS JOIN parent_rows p ON p.graph = t.graph AND p.version = t.born
    LEFT JOIN node_rows earlier ON earlier.graph = p.parent_graph AND earlier.id = t.node AND earlier.born = (
      SELECT max(born) FROM node_rows WHERE graph = p.parent_graph AND id = t.node AND born <= p.parent_version)
    WHERE earlier.born OR (p.is_file OR t.born = 1) AND NOT EXISTS (
      SELECT 1 FROM origin_rows WHERE graph = t.graph AND version = t.born AND node = t.node))
  SELECT json_group_array(json_array(graph, node, born)) FROM trail WHERE is_end)) found
CROSS JOIN node_rows s ON s.graph = json_extract(found.value, '$[0]') AND s.id = json_extract(found.value, '$[1]')
                      AND s.born = json_extract(found.value, '$[2]')
CROSS JOIN graph_rows home ON home.id = s.graph;

CREATE VIEW sources AS
SELECT graph, node, name, op, source_graph, source_version, source_node, source_name, source_op, source_tensor
FROM source_rows WHERE died = 2147483647;

CREATE VIEW sources_at AS
SELECT s.graph, v.version, node, name, op, source_graph, source_version, source_node, source_name, source_op,
       source_tensor
FROM history v CROSS JOIN source_rows s ON s.graph = v.graph AND s.born <= v.version AND v.version < s.died;
