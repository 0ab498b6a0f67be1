// The cost of a query, counted in SQLite's VM steps, is linear in its input size, not quadratic.
import assert from 'node:assert/strict';
import { after, before, test } from 'node:test';
import { runSqlite } from '../support/database.mjs';
import { makeGraph, makeNode, makeTensor } from '../support/graphs.mjs';
import { Server } from '../support/server.mjs';

const SCALE = 4;
const MAX_STEP_RATIO = 1.3 * SCALE;

// A chain in which every other node is an Identity, which `simplify` removes.
const buildChain = (nodeCount) =>
  makeGraph(
    [makeTensor('x', [4])],
    Array.from({ length: nodeCount }, (_, i) => makeNode(`n${i}`, i % 2 ? 'Elu' : 'Identity', [i ? `n${i - 1}` : 'x'])),
    [`n${nodeCount - 1}`],
  );

// Each builds the graph "g" with a size that is proportional to `scale`.
const historyBuilders = {
  async buildLargeGraph(server, scale) {
    await server.submitGraph(buildChain(100 * scale), 'g');
    await server.runPasses('g', 'simplify');
  },
  // Each round creates a state of every node, and nodes and scopes with new ids.
  async buildLongHistory(server, scale) {
    await server.submitGraph(buildChain(6), 'g');
    for (let round = 0; round < 12 * scale; round++) {
      await server.runPasses('g', 'simplify', 'partition');
      await server.requestJson('POST', '/v1/graphs/g/revert', { version: 1 });
    }
  },
  async buildSmallEdits(server, scale) {
    await server.submitGraph(buildChain(100 * scale), 'g');
    const buildEdit = (_, i) => ({
      name: 'edit',
      params: { steps: [{ do: 'set_attr', select: `n${2 * i + 1}`, attrs: { alpha: 0.5 } }] },
    });
    for (let i = 0; i < scale; i++)
      await server.runPasses('g', ...Array.from({ length: 20 }, (_, j) => buildEdit(_, 20 * i + j)));
  },
};

const servers = {};
before(async () => {
  for (const [name, buildHistory] of Object.entries(historyBuilders)) {
    servers[name] = [];
    for (const scale of [1, SCALE]) {
      const server = await new Server().startProcess();
      servers[name].push(server);
      await buildHistory(server, scale);
    }
  }
});
after(() => Promise.all(Object.values(servers).flatMap((pair) => pair.map((server) => server.stopAndDeleteFiles()))));

const countSteps = (server, query) =>
  Number(runSqlite(server.db, '-readonly', '.stats vmstep', query).match(/VM-steps: (\d+)$/)[1]);

function assertLinearScaling(historyName, queries) {
  const failures = queries.flatMap((query) => {
    const [small, large] = servers[historyName].map((server) => countSteps(server, query));
    return large > MAX_STEP_RATIO * small ? [`${small} -> ${large} steps: ${query}`] : [];
  });
  assert.deepEqual(failures, []);
}

const makeCountQuery = (from) => `SELECT count(*) FROM ${from}`;
const makeJoinQuery = (left, right, condition, filter = 'true') =>
  makeCountQuery(`${left} a JOIN ${right} b ON a.graph = b.graph AND ${condition} WHERE a.graph = 'g' AND ${filter}`);
const makeGroupByVersionQuery = (view) => `SELECT version, count(*) FROM ${view} WHERE graph = 'g' GROUP BY version`;

const VERSIONED_VIEWS = ['nodes_at', 'edges_at', 'tensors_at', 'scopes_at'];
const CHANGE_VIEWS = ['history', 'changes', 'origins', 'blame', 'tensor_changes'];

// The results of these queries are no larger than the stored rows, for any history.
const CHANGE_QUERIES = [
  ...CHANGE_VIEWS.flatMap((view) => [
    makeCountQuery(view),
    makeGroupByVersionQuery(view),
    makeJoinQuery('history', view, 'a.version = b.version'),
  ]),
  ...['nodes', 'edges', 'tensors', 'scopes'].map(makeCountQuery),
  ...VERSIONED_VIEWS.map((view) => makeCountQuery(`${view} WHERE graph = 'g' AND version = 2`)),
  ...['changes', 'origins', 'blame', 'tensor_changes'].flatMap((view) => [
    makeJoinQuery('nodes', view, 'a.id = b.node'),
    makeCountQuery(
      `nodes a WHERE EXISTS (SELECT 1 FROM ${view} b WHERE b.graph = a.graph AND b.node = a.id AND b.version > 1)`,
    ),
  ]),
  ...['changes', 'blame', 'tensor_changes'].map((view) =>
    makeJoinQuery('nodes', view, 'a.name = b.name', "a.name != ''"),
  ),
  makeJoinQuery('changes', 'origins', 'a.version = b.version AND a.node = b.node'),
  "SELECT version, op FROM nodes_at WHERE graph = 'g' AND name = 'n1' ORDER BY version",
  "SELECT version, shape FROM tensors_at WHERE graph = 'g' AND name = 'n1' ORDER BY version",
  "SELECT version, src FROM edges_at WHERE graph = 'g' AND dst = 3 ORDER BY version",
];

// Finds every node that is reachable from `start`, one node at a time.
const makeTraversalQuery = (from, start, next, current) =>
  `WITH RECURSIVE visited (id) AS (SELECT ${start} UNION SELECT ${next} FROM visited JOIN ${from} AND ${current} = visited.id)
   SELECT count(*) FROM visited`;
const LAST_NODE = "max(id) FROM nodes WHERE graph = 'g'";

const JOINS_OF_VERSIONS = [
  ...[
    "edges e ON e.graph = 'g'",
    "edges_at e ON e.graph = 'g' AND e.version = 1",
    `edges_at e JOIN nodes_at n ON n.graph = e.graph AND n.version = e.version AND n.id = e.dst
     JOIN tensors_at t ON t.graph = e.graph AND t.version = e.version AND t.node = e.src
     WHERE e.graph = 'g' AND e.version = 1`,
  ].flatMap((from) => [
    makeTraversalQuery(from, 1, 'e.dst', 'e.src'),
    makeTraversalQuery(from, LAST_NODE, 'e.src', 'e.dst'),
  ]),
  ...[
    ['nodes_at', 'id'],
    ['edges_at', 'src'],
    ['edges_at', 'dst'],
    ['tensors_at', 'node'],
    ['changes', 'node'],
    ['sources_at', 'node'],
  ].flatMap(([view, column]) => [
    makeCountQuery(
      `nodes a WHERE EXISTS (SELECT 1 FROM ${view} WHERE graph = a.graph AND version = 1 AND ${column} = a.id)`,
    ),
    makeJoinQuery('nodes', view, `a.id = b.${column}`, 'b.version = 1'),
    makeCountQuery(`json_each((SELECT json_group_array(id) FROM nodes)) a JOIN ${view} b ON b.${column} = a.value
           WHERE b.graph = 'g' AND b.version = 1`),
  ]),
  ...['nodes', 'tensors'].flatMap((view) => [
    makeJoinQuery(`${view}_at`, view, 'a.name = b.name', 'a.version = 1'),
    makeJoinQuery(view, `${view}_at`, 'a.name = b.name', 'b.version = 1'),
    makeJoinQuery(`${view}_at`, `${view}_at`, 'a.name = b.name', 'a.version = 1 AND b.version = 2'),
    makeJoinQuery(`${view}_at`, `${view}_at`, 'a.name = b.name AND b.version = a.version + 1', 'a.version = 1'),
    makeCountQuery(`${view}_at a LEFT JOIN ${view} b ON a.graph = b.graph AND a.name = b.name WHERE a.version = 1`),
    makeCountQuery(
      `${view}_at a WHERE version = 1 AND NOT EXISTS (SELECT 1 FROM ${view} WHERE graph = a.graph AND name = a.name)`,
    ),
    makeCountQuery(
      `${view} a WHERE NOT EXISTS (SELECT 1 FROM ${view}_at WHERE graph = a.graph AND name = a.name AND version = 1)`,
    ),
  ]),
  makeJoinQuery('nodes_at', 'nodes', 'a.name = b.name', 'a.version = 1 AND a.op != b.op'),
  makeJoinQuery('nodes_at', 'nodes', 'a.id = b.id', 'a.version = 1'),
  makeJoinQuery('nodes', 'tensors', 'a.name = b.name'),
  makeJoinQuery('edges_at', 'edges', 'a.src = b.src AND a.dst = b.dst', 'a.version = 1'),
  makeJoinQuery(
    'tensors_at',
    'edges_at',
    'a.version = b.version AND a.node = b.src AND a.port = b.src_port',
    'a.version = 1',
  ),
  makeCountQuery(`nodes_at a JOIN edges_at e ON e.graph = a.graph AND e.version = a.version AND e.src = a.id
         JOIN nodes_at b ON b.graph = e.graph AND b.version = e.version AND b.id = e.dst
         JOIN tensors_at t ON t.graph = b.graph AND t.version = b.version AND t.node = b.id
         WHERE a.graph = 'g' AND a.version = 1 AND a.op = 'Elu'`),
];

test('joins by name and by id are linear in the size of the graph', () => {
  assertLinearScaling('buildLargeGraph', [
    ...JOINS_OF_VERSIONS,
    ...CHANGE_QUERIES,
    ...[...VERSIONED_VIEWS, 'sources_at'].map(makeGroupByVersionQuery),
    makeJoinQuery('nodes_at', 'nodes_at', 'a.name = b.name AND b.version = a.version + 1'),
    makeJoinQuery('nodes_at', 'edges_at', 'a.version = b.version AND a.id = b.dst'),
    makeJoinQuery('nodes', 'sources', 'a.name = b.name'),
    makeJoinQuery('sources', 'nodes_at', 'a.source_name = b.name AND a.source_version = b.version'),
  ]);
});

test('queries over all versions are linear in the length of the history', () => {
  assertLinearScaling('buildLongHistory', [
    ...CHANGE_QUERIES,
    ...VERSIONED_VIEWS.flatMap((view) => [
      makeCountQuery(view),
      makeGroupByVersionQuery(view),
      `SELECT graph, version, count(*) FROM ${view} GROUP BY graph, version`,
      `SELECT * FROM ${view} WHERE graph = 'g' ORDER BY version`,
      `SELECT DISTINCT version FROM ${view} WHERE graph = 'g' AND version > 1`,
      makeJoinQuery('history', view, 'a.version = b.version'),
      `SELECT h.version, h.pass, count(*) FROM history h JOIN ${view} USING (graph, version) WHERE graph = 'g' GROUP BY 1`,
    ]),
    ...[makeGroupByVersionQuery('sources_at'), makeCountQuery('sources')],
  ]);
});

test('queries over many small edits to a large graph are linear in their sum', () => {
  assertLinearScaling('buildSmallEdits', [...CHANGE_QUERIES, ...JOINS_OF_VERSIONS, makeCountQuery('sources')]);
});

test('a query of one graph scans no rows of other graphs', () => {
  const filters = ['true', 'version = 2', 'node = 2', "name = 'n1'", "op = 'Elu'"];
  const queries = [
    ...[...CHANGE_QUERIES, ...JOINS_OF_VERSIONS].filter((query) => /'g'/.test(query) && !/json_each/.test(query)),
    ...['blame', 'changes', 'sources_at'].flatMap((view) =>
      filters.map((filter) => `SELECT * FROM ${view} WHERE graph = 'g' AND ${filter}`),
    ),
  ];
  // The views scan only their recursive tables and json_each, under these aliases.
  const fullScan = /SCAN (?!(ancestor|found|visited|t|CONSTANT)\b)|ANY\(|BLOOM/;
  for (const query of queries)
    assert.doesNotMatch(
      runSqlite(servers.buildLargeGraph[0].db, '-readonly', `EXPLAIN QUERY PLAN ${query}`),
      fullScan,
      query,
    );
});

test('long histories pass check, and every version replays', async () => {
  for (const name of ['buildLongHistory', 'buildSmallEdits']) {
    const { problems, versions, replayed } = await servers[name][1].requestJson('POST', '/v1/check', { replay: true });
    assert.deepEqual([problems, replayed], [[], versions - 1], name);
  }
});
