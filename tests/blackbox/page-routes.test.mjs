// The routes that the page uses, tested without a browser.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { makeConstant, makeGraph, makeIfNode, makeNode, makeTensor, Random } from '../support/graphs.mjs';
import { makeOnnxModel, makeValueInfo } from '../support/onnx.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const queryNodeId = async (name, label) =>
  (await server.querySql('SELECT id FROM nodes WHERE graph = ? AND name = ?', name, label))[0][0];

async function requestStatistics(dataType, values, count = values.length) {
  const initializer = [{ name: 'w', dataType, dims: [count], rawData: Buffer.from(values.buffer) }];
  const name = await server.submitGraph(
    makeOnnxModel({ initializer, output: [makeValueInfo('w', dataType, [count])] }),
  );
  const { tensors } = await server.requestJson(
    'GET',
    `/v1/graphs/${name}/nodes/${await queryNodeId(name, 'w')}/statistics`,
  );
  return { name, ...tensors[0] };
}

test('the page and its files come from the binary, under a strict policy', async () => {
  const files = {
    '/': 'text/html',
    '/page/main.js': 'text/javascript',
    '/page/worker.js': 'text/javascript',
    '/page/page.css': 'text/css',
  };
  for (const [path, type] of Object.entries(files)) {
    const { headers } = await server.sendRequest('GET', path);
    assert.equal(headers['content-type'], `${type}; charset=utf-8`);
    assert.match(headers['content-security-policy'], /^default-src 'none'; script-src 'self';.*frame-ancestors 'none'/);
    assert.doesNotMatch(headers['content-security-policy'], /unsafe|\*|data:|blob:/);
  }
  assert.match(String(await server.requestBytes('GET', '/page/licences.txt')), /== @dagrejs\/dagre.*== preact/s);
  await server.assertError(404, /no file "other.js"/, 'GET', '/page/other.js');
});

test('an outline has the nodes and edges of the views, and infers the shapes that are not stored', async () => {
  const body = makeGraph([], [makeNode('inner', 'Neg', ['joined'])], ['inner']);
  const nodes = [
    makeNode('joined', 'Concat', ['x', 'x'], { axis: 0 }),
    makeNode('clipped', 'Clip', ['x', '', ''], {}, { after: ['joined'] }),
    makeIfNode('y', 'c', body, makeGraph([], [makeNode('other', 'Abs', ['joined'])], ['other'])),
  ];
  const name = await server.submitGraph(
    makeGraph([makeTensor('x', ['n', 3]), makeTensor('c', [], 'bool')], nodes, ['y', 'clipped']),
  );
  const { scopes } = await server.requestJson('GET', `/v1/graphs/${name}/outline`);
  const all = scopes.flatMap((scope) => scope.nodes);
  const edges = all.flatMap(({ id, inputs }) =>
    inputs.filter((input) => input.length).map(([src, port, capture = null]) => [src, port, id, capture]),
  );
  const stored = await server.querySql('SELECT src, src_port, dst, capture FROM edges WHERE graph = ?', name);
  assert.deepEqual(edges.sort(), stored.sort());
  assert.deepEqual([[all.length]], await server.querySql('SELECT count(*) FROM nodes WHERE graph = ?', name));
  assert.equal(all.find((entry) => entry.name === 'inner').outputs[0].type, 'float32[2*n,3]');
  assert.deepEqual(await server.querySql("SELECT shape FROM tensors WHERE graph = ? AND name = 'inner'", name), [
    [null],
  ]);
  assert.deepEqual(JSON.parse(server.runCli('outline', name).stdout).scopes, scopes);
  await server.assertError(404, /versions 1 to 1/, 'GET', `/v1/graphs/${name}/outline?version=2`);
});

test('statistics cover a weight of several chunks, and exclude non-finite values', async () => {
  const finite = Float32Array.from(new Random(1).nextFloats(700000, 1000, 1001)).fill(1000, 0, 9);
  const actual = await requestStatistics(1, Float32Array.from([...finite, NaN, Infinity, -Infinity]));
  const mean = finite.reduce((sum, value) => sum + value, 0) / finite.length;
  const deviation = Math.sqrt(finite.reduce((sum, value) => sum + (value - mean) ** 2, 0) / finite.length);
  assert.deepEqual([actual.count, actual.nans, actual.infinities, actual.min], [700003, 1, 2, 1000]);
  assert.equal(
    actual.max,
    finite.reduce((max, value) => Math.max(max, value)),
  );
  assert.ok(Math.abs(actual.mean - mean) < 1e-8 && Math.abs(actual.deviation - deviation) < 1e-8);
  assert.equal(
    actual.histogram.reduce((sum, bin) => sum + bin),
    finite.length,
  );
});

test('statistics handle integers, extreme values, equal values and unsupported types', async () => {
  const bytes = await requestStatistics(3, Int8Array.of(-128, 0, 0, 126));
  assert.deepEqual([bytes.min, bytes.max, bytes.zeros, bytes.histogram[16], bytes.histogram[31]], [-128, 126, 2, 2, 1]);
  assert.match(server.runCli('weights', bytes.name, '1').stdout, /value +int8 +4 +-128/);
  const huge = await requestStatistics(11, Float64Array.of(-Number.MAX_VALUE, Number.MAX_VALUE));
  assert.deepEqual([huge.mean, huge.deviation], [0, Number.MAX_VALUE]);
  const equal = await requestStatistics(10, Uint16Array.of(0x3c00, 0x3c00));
  assert.deepEqual([equal.mean, equal.deviation], [1, 0]);
  assert.equal((await requestStatistics(1, new Float32Array(0))).histogram, undefined);
  const archiveBytes = await requestStatistics(22, Uint8Array.of(1, 2), 4);
  assert.deepEqual([archiveBytes.dtype, archiveBytes.bytes, archiveBytes.zeros], ['int4', 2, undefined]);
});

test('statistics require a node that exists in the version', async () => {
  const name = await server.submitGraph(
    makeGraph([makeTensor('x', [1])], [makeConstant('dead', [7], [1]), makeNode('y', 'Neg', ['x'])], ['y']),
  );
  const path = `/v1/graphs/${name}/nodes/${await queryNodeId(name, 'dead')}/statistics`;
  await server.runPasses(name, 'dce');
  assert.equal((await server.requestJson('GET', `${path}?version=1`)).tensors[0].mean, 7);
  await server.assertError(404, /version 2 has no node/, 'GET', path);
  await server.assertError(404, /no node 4294967297/, 'GET', `/v1/graphs/${name}/nodes/4294967297/statistics`);
});
