import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { test } from 'node:test';
import { makeGraph, makeNode, makeTensor, makeWeights } from '../support/graphs.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const makeLayer = (alpha = 0.5) =>
  makeGraph(
    [makeTensor('x', [4, 4])],
    [
      makeWeights('w', [4, 4]),
      makeWeights('b', [4]),
      makeNode('product', 'MatMul', ['x', 'w']),
      makeNode('dense', 'Add', ['product', 'b']),
      makeNode('leaky', 'LeakyRelu', ['dense'], { alpha }),
      makeNode('squashed', 'Tanh', ['leaky'], {}, { outputs: ['y'] }),
    ],
    ['y'],
  );
const requestBlame = (name, selector, version) =>
  server.requestJson(
    'GET',
    `/v1/graphs/${name}/blame?node=${encodeURIComponent(selector)}${version ? `&version=${version}` : ''}`,
  );
const getNames = (nodes) => nodes.map(({ name }) => name).join(' ');
const formatChanges = ({ changes }) =>
  changes.map(({ graph, version, pass, change }) => `${graph}@${version} ${pass} ${change}`);

test('each change records its pass, rule, actor, time and changed fields', async () => {
  const name = await server.submitGraph(makeLayer());
  const body = { passes: ['simplify'], message: 'tidy' };
  await server.requestJson('POST', `/v1/graphs/${name}/passes`, body, { 'Passbook-Actor': 'nightly' });
  const dense = await requestBlame(name, 'dense');
  const { pass, rule, actor, message, created_at, fields } = dense.changes[1];
  assert.deepEqual([pass, rule, actor, message], ['simplify', 'fuse-gemm', 'nightly', 'tidy']);
  assert.deepEqual([[created_at]], await server.querySql('SELECT updated_at FROM graphs WHERE name = ?', name));
  assert.deepEqual(fields[0], { field: 'op', from: 'Add', to: 'Gemm' });
  assert.equal(getNames(dense.sources), 'product dense');
  assert.equal(getNames((await requestBlame(name, 'dense', 1)).sources), 'dense');
  const product = await requestBlame(name, 'product');
  assert.deepEqual([product.live, product.changes[1].change, getNames(product.heirs)], [false, 'removed', 'dense']);
  assert.equal(getNames(product.sources), 'product');
});

test('sources are traced through fusion, partitioning and lowering', async () => {
  const name = await server.submitGraph(makeLayer());
  const querySources = async (op) => {
    const query = 'SELECT DISTINCT source_name FROM sources WHERE graph = ? AND op = ? ORDER BY source_node';
    return (await server.querySql(query, name, op)).join(' ');
  };
  await server.runPasses(name, 'simplify', 'fuse');
  assert.match(await querySources('Kernel'), /leaky squashed/);
  await server.runPasses(name, 'partition');
  assert.match(await querySources('PartitionedCall'), /product dense leaky squashed/);
  await server.runPasses(name, 'lower');
  assert.match(await querySources('Launch'), /product dense leaky squashed/);
});

test("each device's copy of a sharded node has that node as its source", async () => {
  const name = await server.submitGraph(makeLayer());
  await server.runPasses(name, 'shard', 'merge-ranks');
  const copies = await server.querySql("SELECT source_name FROM sources WHERE graph = ? AND op = 'Tanh'", name);
  assert.deepEqual(copies.flat(), ['squashed', 'squashed']);
});

test('a node is found by its name, its tensor or its id', async () => {
  const name = await server.submitGraph(makeLayer());
  await server.runPasses(name, 'partition');
  const { id } = await requestBlame(name, 'squashed');
  for (const selector of ['y', id, `#${id}`]) assert.equal((await requestBlame(name, selector)).id, id);
  assert.deepEqual(await server.requestJson('GET', `/v1/graphs/${name}/nodes/${id}`), await requestBlame(name, 'y'));
  await server.assertError(404, /no node or tensor "nothing"/, 'GET', `/v1/graphs/${name}/blame?node=nothing`);
  await server.assertError(400, /name or id/, 'GET', `/v1/graphs/${name}/blame`);
  const makeSharedNameNode = (output) => makeNode('twin', 'Abs', ['x'], {}, { outputs: [output], shared_name: true });
  const duplicates = await server.submitGraph(
    makeGraph([makeTensor('x', [1])], [makeSharedNameNode('a'), makeSharedNameNode('b')], ['a', 'b']),
  );
  await server.assertError(
    422,
    /2 nodes are called "twin"; give an id/,
    'GET',
    `/v1/graphs/${duplicates}/blame?node=twin`,
  );
});

test("a revert rolls back a node's origins, and can restore them", async () => {
  const name = await server.submitGraph(makeLayer());
  await server.runPasses(name, 'simplify');
  for (const version of [1, 2]) await server.requestJson('POST', `/v1/graphs/${name}/revert`, { version });
  assert.equal(getNames((await requestBlame(name, 'dense', 3)).sources), 'dense');
  assert.equal(getNames((await requestBlame(name, 'dense', 4)).sources), 'product dense');
  assert.deepEqual((await requestBlame(name, 'product', 3)).sources[0].version, 1);
});

test('a node added by a later submit has that submit as its source, and an edited node keeps its source', async () => {
  const name = await server.submitGraph(makeLayer());
  const edited = makeLayer(0.25);
  edited.nodes.push(makeNode('extra', 'Abs', ['x']));
  await server.submitGraph(edited, name);
  const getSourceVersions = async (selector) =>
    (await requestBlame(name, selector)).sources.map(({ version }) => version);
  assert.deepEqual([await getSourceVersions('leaky'), await getSourceVersions('extra')], [[1], [2]]);
});

test('blame continues through forks', async () => {
  await server.submitGraph(makeLayer(), 'trunk');
  await server.runPasses('trunk', 'simplify');
  await server.requestJson('POST', '/v1/graphs/trunk/fork', { name: 'branch' });
  await server.requestJson('POST', '/v1/graphs/branch/fork', { name: 'twig' });
  await server.requestJson('POST', '/v1/graphs/trunk/revert', { version: 1 });
  const dense = await requestBlame('twig', 'dense');
  assert.deepEqual(formatChanges(dense), [
    'trunk@1 submit added',
    'trunk@2 simplify changed',
    'branch@1 fork added',
    'twig@1 fork added',
  ]);
  assert.deepEqual(
    dense.sources.map(({ graph, name }) => `${graph} ${name}`),
    ['trunk product', 'trunk dense'],
  );
});

test('the sqlite3 shell and the command line return the same results', async () => {
  const name = await server.submitGraph(makeLayer());
  await server.runPasses(name, 'simplify');
  const querySqliteShell = (query) => String(execFileSync('sqlite3', ['-readonly', server.db, query]));
  const where = `WHERE graph = '${name}' AND name = 'dense'`;
  assert.equal(querySqliteShell(`SELECT source_name FROM sources ${where} ORDER BY 1`), 'dense\nproduct\n');
  assert.equal(querySqliteShell(`SELECT source_name FROM sources_at ${where} AND version = 1`), 'dense\n');
  assert.equal(
    querySqliteShell(`SELECT pass, rule FROM blame ${where} ORDER BY version`),
    'submit|\nsimplify|fuse-gemm\n',
  );
  assert.deepEqual(await server.querySql(`SELECT count(*) FROM sources ${where}`), [[2]]);
  const { stdout } = server.runCli('blame', name, 'dense', '--url', server.url);
  assert.match(stdout, /version 2: changed by simplify \[fuse-gemm\], anonymous, 2\d+-.*\n {4}op: Add -> Gemm\n/);
  assert.match(stdout, /submitted as:\n.*\n.*product +MatMul/);
});
