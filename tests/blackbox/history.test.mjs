import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import { makeGraph, makeNode, makeTensor, makeWeights } from '../support/graphs.mjs';
import { repositoryRoot, startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const readExampleGraph = () => JSON.parse(readFileSync(join(repositoryRoot, 'examples/classifier.json')));
const cleanUp = ['eliminate-identity', 'cse', 'dce'];
const getNames = (nodes) => nodes.map(({ name }) => name);

test('each pass that changes the graph creates a version, with its actor and a hash', async () => {
  const name = await server.submitGraph(readExampleGraph());
  const body = { passes: [...cleanUp, 'dce'], message: 'tidy' };
  const response = await server.requestJson('POST', `/v1/graphs/${name}/passes`, body, { 'Passbook-Actor': 'nightly' });
  assert.deepEqual(
    response.passes.map(({ changed }) => changed),
    [true, true, true, false],
  );
  const { versions } = await server.requestJson('GET', `/v1/graphs/${name}/history`);
  assert.deepEqual(
    versions.map(({ pass, actor }) => `${pass} ${actor}`),
    ['submit anonymous', ...cleanUp.map((pass) => `${pass} nightly`)],
  );
  assert.equal(new Set(versions.map(({ hash }) => hash)).size, 4);
  assert.deepEqual((await server.requestJson('GET', `/v1/runs/${response.run}`)).request, body);
  assert.equal(
    String(await server.requestBytes('GET', `/v1/graphs/${name}/diff?from=1&format=text`)),
    readFileSync(join(repositoryRoot, 'tests/golden/cleanup.diff'), 'utf8'),
  );
});

test('a pass that fails after an earlier one succeeded leaves no version, and the run is recorded', async () => {
  const name = await server.submitGraph(readExampleGraph());
  const before = await server.exportGraph(name);
  // The first pass removes the node that `keep` of the second pass selects.
  const passes = ['eliminate-identity', { name: 'dce', params: { keep: ['copy'] } }];
  await server.assertError(400, /pass "dce".*unknown node "copy"/, 'POST', `/v1/graphs/${name}/passes`, { passes });
  assert.deepEqual(await server.exportGraph(name), before);
  const [[status, error]] = await server.querySql(
    'SELECT status, error FROM runs WHERE graph = ? ORDER BY id DESC',
    name,
  );
  assert.equal(status, 'failed');
  assert.match(error, /"copy"/);
  assert.equal((await server.runPasses(name, 'eliminate-identity')).version, 2);
});

test('dry runs and runs without a change are recorded too', async () => {
  const name = await server.submitGraph(readExampleGraph());
  const dry = await server.requestJson('POST', `/v1/graphs/${name}/passes`, { passes: ['dce'], dry_run: true });
  assert.deepEqual([dry.version, dry.passes[0].stats.removed], [1, 1]);
  await server.runPasses(name, 'dce');
  await server.runPasses(name, 'dce');
  const { runs } = await server.requestJson('GET', `/v1/runs?graph=${name}`);
  assert.deepEqual(
    runs.map(({ status }) => status),
    ['unchanged', 'committed', 'dry-run', 'committed'],
  );
});

test('revert restores the old ids, and a revert to the head is a no-op', async () => {
  const name = await server.submitGraph(readExampleGraph());
  await server.runPasses(name, ...cleanUp);
  assert.equal((await server.requestJson('POST', `/v1/graphs/${name}/revert`, { version: 1 })).version, 5);
  assert.equal((await server.requestJson('POST', `/v1/graphs/${name}/revert`, { version: 5 })).version, 5);
  assert.deepEqual((await server.requestJson('GET', `/v1/graphs/${name}/diff?from=1&to=5`)).summary, {
    added: 0,
    removed: 0,
    changed: 0,
    renamed: 0,
  });
  const [[id]] = await server.querySql("SELECT id FROM nodes WHERE graph = ? AND name = 'copy'", name);
  const { changes, readers } = await server.requestJson('GET', `/v1/graphs/${name}/nodes/${id}`);
  assert.deepEqual(
    changes.map(({ pass, change }) => `${pass} ${change}`),
    ['submit added', 'eliminate-identity removed', 'revert added'],
  );
  assert.deepEqual(getNames(readers), ['product']);
});

test('a fork shares its weights and outlives its source', async () => {
  const name = await server.submitGraph(
    makeGraph([makeTensor('x', [500])], [makeWeights('w', [500]), makeNode('y', 'Mul', ['x', 'w'])], ['y']),
  );
  const chunks = await server.querySql('SELECT count(*) FROM chunk_rows');
  const exported = await server.exportGraph(name);
  await server.requestJson('POST', `/v1/graphs/${name}/fork`, { version: 1, name: 'copy' });
  await server.assertError(409, /exists already/, 'POST', `/v1/graphs/${name}/fork`, { name: 'copy' });
  await server.requestJson('DELETE', `/v1/graphs/${name}`);
  await server.assertError(404, /no graph/, 'GET', `/v1/graphs/${name}/history`);
  assert.deepEqual(await server.querySql('SELECT count(*) FROM chunk_rows'), chunks);
  assert.deepEqual(await server.exportGraph('copy'), exported);
  assert.deepEqual(await server.querySql('SELECT status FROM runs WHERE graph = ? ORDER BY id', name), [
    ['committed'],
    ['deleted'],
  ]);
});

test('a file submitted over a graph changes only what differs, and is exported in its own node order', async () => {
  const name = await server.submitGraph(readExampleGraph());
  assert.equal((await server.requestJson('PUT', `/v1/graphs/${name}`, readExampleGraph())).changed, false);
  const edited = readExampleGraph();
  edited.nodes[5].attrs.alpha = 0.25;
  edited.nodes.splice(3, 0, makeNode('extra', 'Abs', ['copy']), edited.nodes.splice(1, 1)[0]);
  await server.submitGraph(edited, name);
  const other = await server.submitGraph(edited);
  assert.deepEqual(await server.exportGraph(name, 'json'), await server.exportGraph(other, 'json'));
  for (const query of ['', `?from=1&other=${other}`]) {
    const { nodes } = await server.requestJson('GET', `/v1/graphs/${name}/diff${query}`);
    assert.deepEqual([getNames(nodes.added), nodes.removed], [['extra'], []]);
    assert.deepEqual(nodes.changed.find((change) => change.name === 'left').changes, [
      { field: 'attribute alpha', from: '0.5', to: '0.25' },
    ]);
  }
});

test('lists are paginated', async () => {
  const name = await server.submitGraph(readExampleGraph());
  await server.runPasses(name, ...cleanUp);
  const first = await server.requestJson('GET', `/v1/graphs/${name}/history?limit=3`);
  const second = await server.requestJson('GET', `/v1/graphs/${name}/history?limit=3&after=${first.next}`);
  assert.deepEqual([first.versions.length, second.versions[0].version, second.next], [3, 4, undefined]);
});

test('concurrent writers each get a distinct version', async () => {
  const makeVariant = (alpha) => makeGraph([makeTensor('x', [1])], [makeNode('y', 'Elu', ['x'], { alpha })], ['y']);
  const responses = await Promise.all(
    [1, 2, 3, 4, 5, 6, 7, 8].map((alpha) => server.requestJson('PUT', '/v1/graphs/raced', makeVariant(alpha))),
  );
  assert.deepEqual(responses.map(({ version }) => version).sort(), [1, 2, 3, 4, 5, 6, 7, 8]);
});

test('acknowledged versions survive SIGKILL, and the sqlite3 shell reads them', async () => {
  const name = await server.submitGraph(readExampleGraph());
  await server.runPasses(name, 'simplify');
  const exported = await server.exportGraph(name);
  await server.stopProcess('SIGKILL');
  await server.startProcess();
  assert.deepEqual(await server.exportGraph(name), exported);
  for (const view of [
    'nodes',
    'edges',
    'tensors',
    'scopes',
    'nodes_at',
    'edges_at',
    'tensors_at',
    'scopes_at',
    'runs',
    'origins',
    'history',
    'changes',
  ]) {
    const query = `SELECT count(*) FROM ${view} WHERE graph = '${name}'`;
    const [[count]] = await server.querySql(query);
    assert.ok(count > 0, view);
    assert.equal(Number(execFileSync('sqlite3', ['-readonly', server.db, query])), count);
  }
});
