-- Explicit references to weights and to the parents of forks, the revisions of passes, and views in linear time.

-- `revision` has no default, so that a process of an older release that still has the file open cannot commit: it
-- would not write weight_rows, and gc would delete the weights of its versions.
CREATE TABLE previous_version_rows AS SELECT * FROM version_rows;
DROP TABLE version_rows;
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
  next_node   INTEGER,           -- of a version that a pass made: the first ids that the pass could allocate
  next_scope  INTEGER,
  revision    INTEGER NOT NULL,  -- of that pass; 0 for a submit, a revert or a fork
  PRIMARY KEY (graph, version)
) WITHOUT ROWID;
INSERT INTO version_rows SELECT *, next_node IS NOT NULL FROM previous_version_rows;
DROP TABLE previous_version_rows;

-- The payloads that each graph's rows refer to. store/db/migrate.c adds those of the existing rows.
CREATE TABLE weight_rows (
  graph   INTEGER NOT NULL,
  hash    BLOB NOT NULL,     -- of a chunk, which lists other chunks if `bytes` is over 1 MiB
  bytes   INTEGER NOT NULL,
  version INTEGER NOT NULL,  -- the first that refers to it
  PRIMARY KEY (graph, hash, bytes)
) WITHOUT ROWID;

CREATE TABLE fork_rows (
  graph          INTEGER PRIMARY KEY,
  parent         INTEGER,    -- in graph_rows or deleted_graph_rows; NULL if it was deleted before format 4
  parent_version INTEGER NOT NULL
);
CREATE INDEX forks_by_parent ON fork_rows (parent, parent_version);
INSERT INTO fork_rows
SELECT graph, parent_graph, parent_version FROM parent_rows
WHERE (graph, version) IN (SELECT graph, version FROM version_rows WHERE version = 1 AND pass = 'fork');

-- A deleted graph that has forks keeps its rows up to the last version that was forked, but no weight_rows.
CREATE TABLE deleted_graph_rows (
  id   INTEGER PRIMARY KEY,
  name TEXT NOT NULL,
  head INTEGER NOT NULL,
  run  INTEGER NOT NULL      -- that deleted it
);

-- SQLite builds no automatic index on a WITHOUT ROWID table, so a join by name needs these.
CREATE INDEX nodes_by_name ON node_rows (graph, name);
CREATE INDEX tensors_by_name ON tensor_rows (graph, name);

-- The planner is told that a history is long, that a node has several states, and by likelihood() that a state is
-- valid in few versions. It then finds the versions of each state by a range, instead of scanning states for each
-- version. The rows per graph are high enough that even one version is not scanned in an inner loop. SQLite 3.40 reads
-- these numbers as 32 bits. tests/blackbox/sql-growth.test.mjs verifies the resulting plans.
DELETE FROM sqlite_stat1
WHERE tbl IN ('version_rows', 'node_rows', 'edge_rows', 'tensor_rows', 'change_rows', 'origin_rows');
INSERT INTO sqlite_stat1 VALUES
  ('version_rows', 'version_rows', '4000000000 10000 1'),
  ('node_rows', 'node_rows', '4000000000 40000000 4 1'),
  ('node_rows', 'nodes_by_name', '4000000000 40000000 5'),
  ('edge_rows', 'edge_rows', '4000000000 40000000 6 2 1'),
  ('edge_rows', 'edges_by_source', '4000000000 40000000 6'),
  ('tensor_rows', 'tensor_rows', '4000000000 40000000 4 1 1'),
  ('tensor_rows', 'tensors_by_name', '4000000000 40000000 5'),
  ('change_rows', 'change_rows', '4000000000 40000000 4000 1'),
  ('origin_rows', 'origin_rows', '4000000000 24000000 2000 2 1');
ANALYZE sqlite_schema;

DROP VIEW history;
CREATE VIEW history AS
SELECT g.name AS graph, v.version, v.pass, v.params, v.actor, v.created_at, v.hash, v.message, v.run,
       v.nodes, v.duration_ms, nullif(v.revision, 0) AS revision
FROM graph_rows g JOIN version_rows v ON v.graph = g.id;

DROP VIEW nodes;
CREATE VIEW nodes AS
SELECT g.name AS graph, n.id, n.scope, n.name, n.op, n.domain, n.attrs, n.marks, n.position
FROM graph_rows g JOIN node_rows n ON n.graph = g.id AND likelihood(n.died = 2147483647, 0.05);

DROP VIEW nodes_at;
CREATE VIEW nodes_at AS
SELECT g.name AS graph, v.version, n.id, n.scope, n.name, n.op, n.domain, n.attrs, n.marks, n.position
FROM graph_rows g JOIN node_rows n ON n.graph = g.id
JOIN version_rows v ON v.graph = g.id
  AND likelihood(n.born <= v.version, 0.07) AND likelihood(v.version < n.died, 0.07);

-- The unary + makes SQLite search the nodes from the edges. CROSS JOIN would also order the enclosing query.
DROP VIEW edges_at;
CREATE VIEW edges_at AS
SELECT g.name AS graph, v.version, e.src, e.src_port, e.dst, iif(e.src_port < 0, -1, e.dst_port) AS dst_port,
       iif(e.src_port < 0, 'control', 'data') AS kind, e.capture, e.info
FROM graph_rows g JOIN edge_rows e ON e.graph = g.id
JOIN node_rows n ON n.graph = e.graph AND n.id = +e.dst AND n.born = +e.born
JOIN version_rows v ON v.graph = g.id
  AND likelihood(n.born <= v.version, 0.07) AND likelihood(v.version < n.died, 0.07);

DROP VIEW tensors_at;
CREATE VIEW tensors_at AS
SELECT g.name AS graph, v.version, t.node, t.port, t.name, t.dtype, t.shape, t.layout, t.bytes, t.info
FROM graph_rows g JOIN tensor_rows t ON t.graph = g.id
JOIN node_rows n ON n.graph = t.graph AND n.id = +t.node AND n.born = +t.born
JOIN version_rows v ON v.graph = g.id
  AND likelihood(n.born <= v.version, 0.07) AND likelihood(v.version < n.died, 0.07);

DROP VIEW scopes_at;
CREATE VIEW scopes_at AS
SELECT g.name AS graph, v.version, s.id, s.owner, s.slot, s.attrs
FROM graph_rows g JOIN scope_rows s ON s.graph = g.id
JOIN version_rows v ON v.graph = g.id
  AND likelihood(s.born <= v.version, 0.02) AND likelihood(v.version < s.died, 0.02);

-- A change belongs to the state that it created, and a removal to the state that it ended. The condition is given
-- from both sides, so that either table can be searched from a row of the other.
CREATE VIEW node_change_rows AS
SELECT n.graph, c.version, v.pass, c.rule, c.change, c.node, n.name, n.op, v.actor, v.created_at, v.message, v.run
FROM change_rows c
JOIN node_rows n ON n.graph = c.graph AND n.id = c.node AND c.version IN (n.born, n.died)
  AND n.born = iif(c.change = 'removed',
                   (SELECT max(born) FROM node_rows WHERE graph = c.graph AND id = c.node AND born < c.version),
                   c.version)
JOIN version_rows v ON v.graph = c.graph AND v.version = c.version;

DROP VIEW changes;
CREATE VIEW changes AS
SELECT g.name AS graph, c.version, c.pass, c.rule, c.change, c.node, c.name, c.op
FROM graph_rows g JOIN node_change_rows c ON c.graph = g.id;

-- node_rows lets SQLite find the origins of a node without a version.
DROP VIEW origins;
CREATE VIEW origins AS
SELECT g.name AS graph, o.version, o.node, o.from_node
FROM graph_rows g JOIN origin_rows o ON o.graph = g.id
JOIN node_rows n ON n.graph = o.graph AND n.id = o.node AND n.born = o.version;

-- Each tensor whose dtype, shape or layout differs from that of its node's previous state.
DROP VIEW tensor_changes;
CREATE VIEW tensor_changes AS
SELECT g.name AS graph, v.version, v.pass, n.id AS node, n.name, t.port, was.dtype AS old_dtype, t.dtype,
       was.shape AS old_shape, t.shape, was.layout AS old_layout, t.layout
FROM graph_rows g JOIN node_rows n ON n.graph = g.id
JOIN version_rows v ON v.graph = n.graph AND v.version = n.born
CROSS JOIN tensor_rows t ON t.graph = n.graph AND t.node = n.id AND t.born = n.born
CROSS JOIN tensor_rows was ON was.graph = n.graph AND was.node = n.id AND was.port = t.port
  AND was.born = (SELECT max(born) FROM node_rows WHERE graph = n.graph AND id = n.id AND born < n.born)
WHERE (was.dtype, was.shape, was.layout) IS NOT (t.dtype, t.shape, t.layout);

-- What each version was made from: the one before it, the `base` of a submit, the version that a revert restored,
-- or the one that was forked.
DROP VIEW parent_rows;
CREATE VIEW parent_rows AS
SELECT v.graph, v.version, v.pass = 'submit' OR json_type(v.params, '$.stage_file') IS NOT NULL AS is_file,
       iif(v.version > 1, v.graph, (SELECT parent FROM fork_rows WHERE graph = v.graph)) AS parent_graph,
       coalesce(CASE WHEN v.pass IN ('revert', 'fork') THEN json_extract(v.params, '$.version')
                     WHEN v.pass = 'submit' THEN json_extract(v.params, '$.base') END,
                v.version - 1) AS parent_version
FROM version_rows v;

-- Every graph that has rows, deleted or not. A UNION could not be searched by id in a correlated subquery.
CREATE VIEW stored_graph_rows AS
SELECT v.graph AS id, coalesce(g.name, d.name) AS name, r.created_at AS deleted_at
FROM version_rows v LEFT JOIN graph_rows g ON g.id = v.graph LEFT JOIN deleted_graph_rows d ON d.id = v.graph
LEFT JOIN run_rows r ON r.id = d.run
WHERE v.version = 1;

-- A fork's nodes keep their ids, so their changes continue in its ancestors.
CREATE VIEW blame_rows AS
SELECT g.name AS graph, c.node, c.name, c.op, (SELECT name FROM stored_graph_rows WHERE id = c.graph) AS in_graph,
       c.version, c.change, c.pass, c.rule, c.actor, c.created_at, c.message, c.run,
       (SELECT deleted_at FROM stored_graph_rows WHERE id = c.graph) AS deleted_at, c.graph AS in_graph_id
FROM graph_rows g
JOIN json_each((
  WITH RECURSIVE ancestor (graph, version) AS (
    SELECT g.id, g.head
    UNION
    SELECT f.parent, f.parent_version FROM ancestor JOIN fork_rows f USING (graph) WHERE f.parent IS NOT NULL)
  SELECT json_group_object(CAST(graph AS TEXT), version) FROM ancestor)) ancestor
JOIN node_change_rows c ON c.graph = CAST(ancestor.key AS INTEGER) AND +c.version <= ancestor.value
WHERE c.graph = g.id OR EXISTS (SELECT 1 FROM node_rows own WHERE own.graph = g.id AND own.id = c.node);

DROP VIEW blame;
CREATE VIEW blame AS
SELECT graph, node, name, op, in_graph, version, change, pass, rule, actor, created_at, message, run, deleted_at
FROM blame_rows;

-- The submitted nodes that each state of a node came from. The traversal leads from a state to the states of its
-- origins, and to the node's own state in the parent version; it ends where a file added a node. It is a subquery,
-- not a join, so that SQLite runs it only for the nodes that a query selects.
DROP VIEW source_rows;
CREATE VIEW source_rows AS
SELECT g.name AS graph, n.born, n.died, n.id AS node, n.name, n.op,
       (SELECT name FROM stored_graph_rows WHERE id = s.graph) AS source_graph,
       s.born AS source_version, s.id AS source_node, s.name AS source_name, s.op AS source_op,
       (SELECT t.name FROM tensor_rows t
        WHERE t.graph = s.graph AND t.node = s.id AND t.born = s.born AND t.port = 0) AS source_tensor,
       (SELECT deleted_at FROM stored_graph_rows WHERE id = s.graph) AS source_deleted_at
FROM graph_rows g
JOIN node_rows n ON n.graph = g.id
CROSS JOIN json_each((
  WITH RECURSIVE visited (graph, node, born, is_source) AS (
    SELECT n.graph, n.id, n.born, 0
    UNION
    SELECT t.graph, o.from_node,
           (SELECT max(born) FROM node_rows WHERE graph = t.graph AND id = o.from_node AND born < t.born), 0
    FROM visited t CROSS JOIN origin_rows o ON o.graph = t.graph AND o.version = t.born AND o.node = t.node
    UNION
    SELECT iif(earlier.born, earlier.graph, t.graph), t.node, coalesce(earlier.born, t.born), earlier.born IS NULL
    FROM visited t CROSS JOIN parent_rows p ON p.graph = t.graph AND p.version = t.born
    LEFT JOIN node_rows earlier ON earlier.graph = p.parent_graph AND earlier.id = t.node AND earlier.born = (
      SELECT max(born) FROM node_rows WHERE graph = p.parent_graph AND id = t.node AND born <= p.parent_version)
    WHERE earlier.born OR (p.is_file OR t.born = 1) AND NOT EXISTS (
      SELECT 1 FROM origin_rows WHERE graph = t.graph AND version = t.born AND node = t.node))
  SELECT json_group_array(json_array(graph, node, born)) FROM visited WHERE is_source)) found
CROSS JOIN node_rows s ON s.graph = json_extract(found.value, '$[0]') AND s.id = json_extract(found.value, '$[1]')
                      AND s.born = json_extract(found.value, '$[2]');

DROP VIEW sources;
CREATE VIEW sources AS
SELECT graph, node, name, op, source_graph, source_version, source_node, source_name, source_op, source_tensor,
       source_deleted_at
FROM source_rows WHERE died = 2147483647;

DROP VIEW sources_at;
CREATE VIEW sources_at AS
SELECT s.graph, v.version, node, name, op, source_graph, source_version, source_node, source_name, source_op,
       source_tensor, source_deleted_at
FROM source_rows s
JOIN history v ON v.graph = s.graph AND likelihood(s.born <= v.version, 0.07) AND likelihood(v.version < s.died, 0.07);
