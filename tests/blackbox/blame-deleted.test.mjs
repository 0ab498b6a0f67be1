// Forks keep the history that they inherit when their ancestors are deleted.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { runSqlite } from '../support/database.mjs';
import { makeGraph, makeNode, makeTensor } from '../support/graphs.mjs';
import { startTestServer } from '../support/server.mjs';

const buildConstant = (name, dtype, values) => makeNode(name, 'Const', [], { value: { dtype, shape: [9], values } });
const buildModel = (seed) =>
  makeGraph(
    [makeTensor('x', [9])],
    [
      buildConstant('w', 'float32', Array(9).fill(seed)),
      buildConstant('labels', 'string', Array(9).fill(`label ${seed}`)),
      makeNode('y', 'Add', ['x', 'w']),
    ],
    ['y', 'labels'],
  );

const submitGraphAsActor = (server, name, seed, actor) =>
  server.requestJson('PUT', `/v1/graphs/${name}`, buildModel(seed), { 'Passbook-Actor': actor });
const forkGraph = (server, parent, name, version) =>
  server.requestJson('POST', `/v1/graphs/${parent}/fork`, { name, version });
const deleteGraph = (server, name) => server.requestJson('DELETE', `/v1/graphs/${name}`);
const getBlame = (server, name, selector = 'w') =>
  server.requestJson('GET', `/v1/graphs/${name}/blame?node=${selector}`);
const listChanges = async (...args) =>
  (await getBlame(...args)).changes.map(
    ({ graph, version, actor, deleted_at }) => `${graph}@${version} ${actor}${deleted_at ? ' deleted' : ''}`,
  );
const countVersions = async (server) => (await server.querySql('SELECT count(*) FROM version_rows'))[0][0];
const assertDatabaseValid = async (server) =>
  assert.deepEqual((await server.requestJson('POST', '/v1/check', { replay: true })).problems, []);

test('blame and sources survive the deletion of every ancestor, gc, and the reuse of the names', async (t) => {
  const server = await startTestServer(t);
  await submitGraphAsActor(server, 'base', 1, 'alice');
  await submitGraphAsActor(server, 'base', 2, 'bob');
  await forkGraph(server, 'base', 'middle');
  await submitGraphAsActor(server, 'middle', 3, 'carol');
  await forkGraph(server, 'middle', 'leaf');
  for (const name of ['base', 'middle']) await deleteGraph(server, name);
  assert.equal((await server.requestJson('POST', '/v1/gc')).chunks, 4);
  for (const view of ['history', 'nodes_at', 'changes', 'blame', 'sources_at'])
    assert.deepEqual(await server.querySql(`SELECT DISTINCT graph FROM ${view}`), [['leaf']], view);
  await server.assertError(404, /no graph "base"/, 'GET', '/v1/graphs/base/export');
  for (const name of ['base', 'middle']) await submitGraphAsActor(server, name, 4, 'dave');

  for (const selector of ['w', 'labels'])
    assert.deepEqual(await listChanges(server, 'leaf', selector), [
      'base@1 alice deleted',
      'base@2 bob deleted',
      'middle@1 anonymous deleted',
      'middle@2 carol deleted',
      'leaf@1 anonymous',
    ]);
  const { changes, sources } = await getBlame(server, 'leaf');
  assert.match(changes[1].fields[0].field, /value/);
  assert.deepEqual([sources[0].graph, sources[0].version, sources[0].deleted_at], ['base', 1, changes[0].deleted_at]);
  assert.match(server.runCli('blame', 'leaf', 'w').stdout, /base \(deleted\) version 2: changed by submit, bob/);
  assert.deepEqual(await listChanges(server, 'base'), ['base@1 dave']);
  await assertDatabaseValid(server);
});

test('two deleted graphs of one name each keep their own forks', async (t) => {
  const server = await startTestServer(t);
  for (const actor of ['alice', 'bob']) {
    await submitGraphAsActor(server, 'base', 1, actor);
    await forkGraph(server, 'base', actor);
    await deleteGraph(server, 'base');
  }
  for (const actor of ['alice', 'bob']) assert.equal((await listChanges(server, actor))[0], `base@1 ${actor} deleted`);
  await assertDatabaseValid(server);
});

test('only the versions that a fork inherits are retained, until the last fork is deleted', async (t) => {
  const server = await startTestServer(t);
  for (const seed of [1, 2, 3, 4]) await submitGraphAsActor(server, 'base', seed, 'alice');
  await forkGraph(server, 'base', 'early', 1);
  await forkGraph(server, 'base', 'late', 3);
  await forkGraph(server, 'late', 'leaf');
  for (const [name, expectedCount] of [
    ['base', 3 + 3],
    ['late', 3 + 3],
    ['leaf', 1 + 1],
    ['early', 0],
  ]) {
    await deleteGraph(server, name);
    assert.equal(await countVersions(server), expectedCount, name);
    await assertDatabaseValid(server);
  }
  for (const table of ['node_rows', 'weight_rows', 'fork_rows', 'deleted_graph_rows'])
    assert.deepEqual(await server.querySql(`SELECT * FROM ${table}`), [], table);
});

test('check verifies the retained history and the references to parents and weights', async (t) => {
  const server = await startTestServer(t);
  for (const seed of [1, 2]) await submitGraphAsActor(server, 'base', seed, 'alice');
  await forkGraph(server, 'base', 'leaf');
  await submitGraphAsActor(server, 'other', 1, 'bob');
  await deleteGraph(server, 'base');
  for (const [index, [sql, expected]] of [
    [
      "UPDATE version_rows SET actor = 'eve' WHERE graph = 1 AND version = 2",
      /base \(deleted\), version 2: the version's rows/,
    ],
    ["UPDATE deleted_graph_rows SET name = 'other'", /other \(deleted\), version 1: the version's rows/],
    ['UPDATE deleted_graph_rows SET run = 1', /run that deleted the graph/],
    ['DELETE FROM deleted_graph_rows', /leaf, version 1: the graph's parent/],
    ['DELETE FROM fork_rows', /leaf, version 1: the graph's parent/],
    ['UPDATE fork_rows SET parent = 3', /leaf, version 1: the graph's parent/],
    ['UPDATE fork_rows SET parent = NULL', /base \(deleted\): no fork/],
    ['UPDATE fork_rows SET parent_version = 1', /leaf, version 1: the graph's parent/],
    ['INSERT INTO fork_rows VALUES (3, 1, 1)', /other, version 1: the graph's parent/],
    ['DELETE FROM weight_rows WHERE graph = 2', /leaf, version 1: weight_rows lacks/],
    ['UPDATE weight_rows SET bytes = bytes + 1', /leaf, version 1: weight_rows lacks/],
    ['UPDATE weight_rows SET version = 0', /leaf, version 1: weight_rows lacks/],
    ['INSERT INTO weight_rows VALUES (2, zeroblob(32), 1, 1)', /leaf: weight_rows has a reference/],
    ['INSERT INTO weight_rows VALUES (9, zeroblob(32), 1, 1)', /weight_rows has rows of the graph with the id 9/],
  ].entries()) {
    const path = `${server.db}.${index}`;
    runSqlite(server.db, '-readonly', `VACUUM INTO '${path}'`);
    runSqlite(path, sql);
    const { status, stdout } = server.runCli('check', '--db', path);
    assert.match(stdout, expected, sql);
    assert.equal(status, 1, sql);
  }
});
