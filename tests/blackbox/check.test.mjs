import assert from 'node:assert/strict';
import { copyFileSync, existsSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { after, before, test } from 'node:test';
import { makeTransformer } from '../bench/models.mjs';
import { makeWeightsModel, recomputeVersionHash, runSqlite } from '../support/database.mjs';
import { makeGraph, makeIfNode, makeNode, makeScalar, makeTensor, makeWeights } from '../support/graphs.mjs';
import { createRandomGraph, listSeeds } from '../support/random-graph.mjs';
import { Server, startTestServer } from '../support/server.mjs';

const server = new Server();
after(() => server.stopAndDeleteFiles());
const resolvePath = (name) => join(server.directory, name);

const makeBranch = (op) => makeGraph([], [makeNode(`${op}_out`, op, ['r'])], [`${op}_out`]);
const source = makeGraph(
  [makeTensor('x', [2, 16]), makeTensor('c', [], 'bool')],
  [
    makeWeights('w', [16]),
    makeNode('same', 'Identity', ['x']),
    makeNode('a', 'Add', ['same', 'w']),
    makeNode('b', 'Add', ['same', 'w']),
    makeScalar('two', 2),
    makeNode('folded', 'Neg', ['two']),
    makeNode('r', 'Sum', ['a', 'b', 'folded']),
    makeIfNode('y', 'c', makeBranch('Relu'), makeBranch('Neg')),
  ],
  ['y'],
);

// Graph 1, "g", has the versions 1 to 5 from the runs 1, 2, 2, 4 and 5. Run 3 failed.
before(async () => {
  await server.startProcess();
  await server.submitGraph(source, 'g');
  await server.requestJson('PUT', '/v1/pipelines/tidy', { passes: ['eliminate-identity', 'simplify'] });
  await server.requestJson('POST', '/v1/graphs/g/passes', { pipeline: 'tidy' });
  await server.sendRequest('POST', '/v1/graphs/g/passes', {
    passes: [{ name: 'extract', params: { outputs: ['none'] } }],
  });
  await server.runPasses('g', { name: 'partition', params: { unsupported: ['If'] } });
  await server.requestJson('POST', '/v1/graphs/g/revert', { version: 3, message: 'back' });
  await server.submitGraph(makeWeightsModel(2), 'heavy');
  await server.submitGraph(makeGraph([], [makeWeights('gone', [9])], ['gone']), 'gone');
  await server.requestJson('DELETE', '/v1/graphs/gone');
  assert.equal(server.runCli('backup', 'pristine.db').status, 0);
});

function checkModifiedDatabase(sql, ...args) {
  copyFileSync(resolvePath('pristine.db'), resolvePath('tampered.db'));
  assert.notEqual(
    runSqlite(resolvePath('tampered.db'), `${sql}; SELECT total_changes() + ${+/CREATE|DROP/.test(sql)}`),
    '0',
    sql,
  );
  const { status, stdout, stderr } = server.runCli('check', '--db', 'tampered.db', '--json', ...args);
  assert.equal(status, 1, `${sql}: ${stdout}${stderr}`);
  return JSON.parse(stdout).problems;
}

const listProblemVersions = (problems) => [
  ...new Set(problems.map((problem) => `${problem.graph} ${problem.version}`)),
];
const listColumns = (table) =>
  runSqlite(resolvePath('pristine.db'), `SELECT name FROM pragma_table_info('${table}')`).split('\n');
const makeCorruptingAssignment = (column) =>
  `${column} = CASE typeof(${column}) WHEN 'null' THEN 1 WHEN 'text' THEN ${column} || ' ' ELSE ${column} + 1000 END`;

test('an unmodified database passes, over HTTP and on the command line', async () => {
  const counts = { graphs: 2, versions: 6, runs: 8, chunks: 5 };
  assert.deepEqual(await server.requestJson('POST', '/v1/check', {}), { ok: true, ...counts, problems: [] });
  const { status, stdout } = server.runCli('check', 'g', '--replay', '--url', server.url);
  assert.deepEqual([status, stdout], [0, 'ok: graphs 1, versions 5, runs 5, chunks 1, replayed 4\n']);
  await server.assertError(404, /no graph "gone"/, 'POST', '/v1/check', { graph: 'gone' });
  await server.assertError(400, /"replay"/, 'POST', '/v1/check', { replay: 'yes' });
});

test('a missing database file is neither created nor reported as valid', () => {
  assert.equal(server.runCli('check', '--db', 'typo.db').status, 2);
  assert.ok(!existsSync(resolvePath('typo.db')));
});

for (const [table, versionColumn] of Object.entries({
  version_rows: 'version',
  change_rows: 'version',
  origin_rows: 'version',
  scope_rows: 'born',
  node_rows: 'born',
  edge_rows: 'born',
  tensor_rows: 'born',
})) {
  test(`altering any column of ${table}, or deleting a row, names the version`, () => {
    const version = table === 'origin_rows' ? 3 : 4;
    const oneRow = `WHERE graph = 1 AND ${versionColumn} = ${version} LIMIT 1`;
    for (const column of listColumns(table)) {
      const [first, ...others] = listProblemVersions(
        checkModifiedDatabase(`UPDATE ${table} SET ${makeCorruptingAssignment(column)} ${oneRow}`, 'g'),
      );
      // The "died" column of a row is hashed with the version that ended the row.
      assert.equal(first, column === 'died' ? 'g 5' : `g ${version}`, column);
      if (!['graph', 'id', 'died', versionColumn].includes(column)) assert.deepEqual(others, [], column);
    }
    assert.equal(listProblemVersions(checkModifiedDatabase(`DELETE FROM ${table} ${oneRow}`))[0], `g ${version}`);
  });
}

test('altering any column of a run is detected, whether or not the run created a version', () => {
  for (const column of listColumns('run_rows')) {
    assert.ok(
      listProblemVersions(
        checkModifiedDatabase(`UPDATE run_rows SET ${makeCorruptingAssignment(column)} WHERE id = 4`),
      ).includes('g 4'),
      column,
    );
    assert.match(
      checkModifiedDatabase(`UPDATE run_rows SET ${makeCorruptingAssignment(column)} WHERE id = 3`)[0].problem,
      /run 3\b/,
      column,
    );
  }
  assert.match(checkModifiedDatabase('DELETE FROM run_rows WHERE id = 3')[0].problem, /run 3 is missing/);
  assert.deepEqual(listProblemVersions(checkModifiedDatabase('DELETE FROM run_rows WHERE id = 2', 'g')), [
    'g 2',
    'g 3',
  ]);
});

const makeDeleteStatements = (where) =>
  ['scope', 'node', 'edge', 'tensor']
    .map((table) => `DELETE FROM ${table}_rows WHERE graph = 1 AND born ${where}`)
    .concat(
      ['change', 'origin', 'version'].map((table) => `DELETE FROM ${table}_rows WHERE graph = 1 AND version ${where}`),
    )
    .join(';');

test('deleting the last version or a whole graph with all its rows is detected', () => {
  const restoreRowsSql = ['node', 'scope']
    .map((table) => `UPDATE ${table}_rows SET died = 2147483647 WHERE died = 5`)
    .join(';');
  const problems = checkModifiedDatabase(
    `${makeDeleteStatements('= 5')}; ${restoreRowsSql}; UPDATE graph_rows SET head = 4 WHERE id = 1`,
  );
  assert.deepEqual(listProblemVersions(problems), ['g 5']);
  assert.match(problems[0].problem, /run 5 committed this version/);
  assert.equal(
    listProblemVersions(
      checkModifiedDatabase(`${makeDeleteStatements('> 0')}; DELETE FROM graph_rows WHERE id = 1`, 'g'),
    )[0],
    'g 1',
  );
});

test("a graph's own row, added rows, and the schema are checked", () => {
  for (const [sql, expectedMessage] of [
    ['UPDATE graph_rows SET head = 4 WHERE id = 1', /beyond the graph's head/],
    ['UPDATE graph_rows SET head = 6 WHERE id = 1', /missing from the history/],
    ["UPDATE graph_rows SET name = 'h' WHERE id = 1", /run 1 committed this version/],
    ["UPDATE graph_rows SET name = x'67' WHERE id = 1", /./],
    ['UPDATE graph_rows SET id = 9 WHERE id = 1', /graph with the id 1/],
    ['UPDATE graph_rows SET next_node = 3 WHERE id = 1', /reuse the id/],
    ['UPDATE graph_rows SET next_scope = 1 WHERE id = 1', /reuse the id/],
    ["INSERT INTO change_rows VALUES (1, 2, 999, 'added', NULL)", /not those that were committed/],
    ["INSERT INTO change_rows VALUES (1, 6, 999, 'added', NULL)", /a version that the history lacks/],
    ["INSERT INTO change_rows VALUES (77, 1, 1, 'added', NULL)", /graph with the id 77/],
    ["UPDATE node_rows SET died = 9 - died WHERE graph = 1 AND name = 'y' AND died IN (4, 5)", /not those/],
    ["DROP VIEW history; CREATE VIEW history AS SELECT 'g' AS graph, 1 AS version, 1 AS run", /view history/],
    ['CREATE TRIGGER t AFTER INSERT ON run_rows BEGIN SELECT 1; END', /trigger t/],
    ['DROP TABLE origin_rows', /table origin_rows/],
  ])
    assert.match(checkModifiedDatabase(sql)[0].problem, expectedMessage, sql);
});

test('altered and missing weights are reported with the version that added them', () => {
  for (const [size, version] of [
    ['64 AND id < 2', 'g 1'],
    ['64 AND id > 2', 'heavy 1'],
    ['1048576', 'heavy 1'],
  ]) {
    const where = `WHERE length(data) = ${size}`;
    for (const sql of [
      `UPDATE chunk_rows SET data = zeroblob(length(data)) ${where}`,
      `DELETE FROM chunk_rows ${where}`,
    ])
      assert.ok(listProblemVersions(checkModifiedDatabase(sql)).includes(version), sql);
  }
  assert.match(
    checkModifiedDatabase("UPDATE chunk_rows SET data = x'00' WHERE length(data) = 36")[0].problem,
    /no version uses/,
  );
});

test("recomputing an altered version's hash invalidates the next hash, and recomputing all hashes fails the replay", () => {
  const listProblems = (...args) =>
    JSON.parse(server.runCli('check', '--db', 'tampered.db', '--json', ...args).stdout).problems;
  checkModifiedDatabase("UPDATE node_rows SET op = 'Max' WHERE graph = 1 AND name = 'r' AND born = 3");
  recomputeVersionHash(resolvePath('tampered.db'), 3);
  assert.deepEqual(listProblemVersions(listProblems()), ['g 4']);
  for (const version of [4, 5]) recomputeVersionHash(resolvePath('tampered.db'), version);
  assert.deepEqual(listProblems(), []);
  const problems = listProblems('--replay');
  assert.deepEqual(listProblemVersions(problems), ['g 3', 'g 4', 'g 5']);
  assert.match(problems[0].problem, /^replaying simplify.* differs at node "r"/);
});

test('a stored pipeline is verified against its hash, and against the runs that used it', () => {
  assert.match(
    checkModifiedDatabase(`UPDATE pipeline_rows SET passes = '["dce"]'`)[0].problem,
    /pipeline tidy@1 has been altered/,
  );
  assert.match(checkModifiedDatabase('DELETE FROM pipeline_rows')[0].problem, /pipeline tidy@1 is not what run 2 used/);
});

test('a corrupted page is a reported problem, not an error', () => {
  const bytes = readFileSync(resolvePath('pristine.db'));
  const page = runSqlite(resolvePath('pristine.db'), "SELECT rootpage FROM sqlite_master WHERE name = 'edge_rows'");
  writeFileSync(resolvePath('torn.db'), bytes.fill(7, (page - 1) * 32768, page * 32768));
  const { status, stdout } = server.runCli('check', '--db', 'torn.db');
  assert.equal(status, 1);
  assert.match(stdout, /damaged|malformed/);
});

test('strings and attributes that resemble a tensor digest are not parsed as one', async (t) => {
  const testServer = await startTestServer(t);
  const sha256 = 'ab'.repeat(32);
  const attrs = { axes: [1], bytes: 5, sha256, text: `{"dtype":"int8","shape":[5],"bytes":5,"sha256":"${sha256}"}` };
  await testServer.submitGraph(
    makeGraph([makeTensor('x', [1])], [makeNode('y', 'Own', ['x'], attrs, { domain: 'my' })], [makeTensor('y', [1])]),
  );
  assert.deepEqual((await testServer.requestJson('POST', '/v1/check', {})).problems, []);
});

test('a new process replays random histories to the same results', async (t) => {
  const testServer = await startTestServer(t);
  const partition = { name: 'partition', params: { unsupported: ['Add', 'Softmax'] } };
  for (const source of [makeTransformer(200, 8), ...listSeeds(15).map((seed) => createRandomGraph(seed))]) {
    const name = await testServer.submitGraph(source);
    await testServer.runPasses(name, 'cse', 'infer-shapes', 'simplify', partition);
    await testServer.runPasses(name, 'inline', 'dce');
    await testServer.requestJson('POST', `/v1/graphs/${name}/revert`, { version: 1 });
    await testServer.runPasses(name, 'simplify', 'fuse');
  }
  const response = JSON.parse(testServer.runCli('check', '--replay', '--json').stdout);
  assert.deepEqual(response.problems, []);
  assert.equal(response.replayed, response.versions - response.graphs);
});
