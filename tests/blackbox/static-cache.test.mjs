// Runs each result step by step beside the original, with NaN in the unused part of the cache.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { makeGraph, makeInt64Vector, makeNode, makeScalar, makeTensor, Random } from '../support/graphs.mjs';
import { assertSameOutputs, openSession, ort } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const CAPACITY = 7;
const WIDTH = 4;
const staticCache = { name: 'static-cache', params: { capacity: CAPACITY } };

// `nodes` compute `y` from `x`, `present`, `mask`, the scalars `cached` and `total`, and the constants below.
function makeDecoder(nodes, { batch = 2, stepSize = 1, opset = 17 } = {}) {
  const inputs = [
    makeTensor('x', [batch, stepSize, WIDTH]),
    makeTensor('past', [batch, 'past_length', WIDTH]),
    makeTensor('mask', [batch, 'total_length']),
  ];
  const prelude = [
    ...Object.entries({ zero: 0, one: 1, minus_one: -1, step_size: stepSize }).map(([name, value]) =>
      makeScalar(name, value, 'int64'),
    ),
    makeInt64Vector('axis1', [1]),
    makeNode('present', 'Concat', ['past', 'x'], { axis: 1 }),
    makeNode('past_shape', 'Shape', ['past']),
    makeNode('cached', 'Gather', ['past_shape', 'one']),
    makeNode('total', 'Add', ['cached', 'step_size']),
  ];
  return makeGraph(inputs, [...prelude, ...nodes], ['y', 'present'], { opset });
}

const makeAttention = (bias) => [
  makeNode('keys', 'Transpose', ['present'], { perm: [0, 2, 1] }),
  makeNode('scores', 'MatMul', ['x', 'keys']),
  makeNode('biased', 'Add', ['scores', bias]),
  makeNode('weights', 'Softmax', ['biased']),
  makeNode('y', 'MatMul', ['weights', 'present']),
];

const cases = {
  'attention with a mask': [makeNode('bias', 'Unsqueeze', ['mask', 'axis1']), ...makeAttention('bias')],
  'a causal mask from ranges': [
    makeNode('rows', 'Range', ['cached', 'total', 'one']),
    makeNode('columns', 'Range', ['zero', 'total', 'one']),
    makeNode('row_matrix', 'Unsqueeze', ['rows', 'axis1']),
    makeNode('is_visible', 'LessOrEqual', ['columns', 'row_matrix']),
    makeScalar('visible', 0),
    makeScalar('hidden', -1e9),
    makeNode('bias', 'Where', ['is_visible', 'visible', 'hidden']),
    ...makeAttention('bias'),
  ],
  'a flattened mask that is indexed': [
    makeInt64Vector('flat_shape', [-1]),
    makeNode('flat', 'Reshape', ['mask', 'flat_shape']),
    makeNode('count', 'Size', ['mask']),
    makeNode('indices', 'Range', ['zero', 'count', 'one']),
    makeNode('gathered', 'Gather', ['flat', 'indices']),
    makeInt64Vector('bias_shape', [2, 1, -1]),
    makeNode('bias', 'Reshape', ['gathered', 'bias_shape']),
    ...makeAttention('bias'),
  ],
  'an index from the end': [makeNode('y', 'Gather', ['present', 'minus_one'], { axis: 1 })],
  'the last element of a running sum': [
    makeNode('sums', 'CumSum', ['mask', 'one']),
    makeInt64Vector('starts', [-1]),
    makeInt64Vector('ends', [1 << 30]),
    makeNode('y', 'Slice', ['sums', 'starts', 'ends', 'axis1']),
  ],
  'a sum and a maximum': [
    makeNode('sum', 'ReduceSum', ['present', 'axis1']),
    makeNode('max', 'ReduceMax', ['present'], { axes: [1] }),
    makeNode('y', 'Add', ['sum', 'max']),
  ],
};

const makeFloats = (values, dims) => new ort.Tensor('float32', Float32Array.from(values), dims);

async function assertStepsMatch(graph, passes = [staticCache]) {
  const name = await server.submitGraph(graph);
  await server.runPasses(name, ...passes);
  const dynamicTensors = await server.querySql(
    `SELECT name FROM tensors t WHERE graph = ? AND name != '' AND
       (shape IS NULL OR EXISTS (SELECT 1 FROM json_each(t.shape) WHERE type != 'integer'))`,
    name,
  );
  assert.deepEqual(dynamicTensors, []);
  const original = await openSession(await server.exportGraph(name, 'onnx', 1));
  const padded = await openSession(await server.exportGraph(name));
  const [batch, stepSize] = graph.inputs[0].shape;
  const random = new Random(stepSize);
  let past = makeFloats([], [batch, 0, WIDTH]);
  let cache = makeFloats(Array(batch * CAPACITY * WIDTH).fill(Number.NaN), [batch, CAPACITY, WIDTH]);
  for (let position = 0; position + stepSize <= CAPACITY; position += stepSize) {
    const total = position + stepSize;
    const x = makeFloats(random.nextFloats(batch * stepSize * WIDTH), [batch, stepSize, WIDTH]);
    const rows = Array.from({ length: batch }, () => random.nextFloats(total));
    const paddedRows = rows.map((row) => [...row, ...Array(CAPACITY - total).fill(Number.NaN)]);
    const expected = await original.run({ x, past, mask: makeFloats(rows.flat(), [batch, total]) });
    const actual = await padded.run({
      x,
      past: cache,
      mask: makeFloats(paddedRows.flat(), [batch, CAPACITY]),
      position: new ort.Tensor('int64', [BigInt(position)], []),
    });
    assertSameOutputs({ y: actual.y }, { y: expected.y });
    [past, cache] = [expected.present, actual.present];
  }
  await Promise.all([original.release(), padded.release()]);
  return name;
}

for (const [title, nodes] of Object.entries(cases))
  test(`every step matches the original: ${title}`, async () => {
    await assertStepsMatch(makeDecoder(nodes));
    await assertStepsMatch(makeDecoder(nodes, { stepSize: 3 }), [staticCache, 'simplify']);
  });

test('every step matches the original: the Attention operator, with and without a mask', async () => {
  const heads = { q_num_heads: 2, kv_num_heads: 2 };
  const settings = { batch: 1, opset: 23 };
  await assertStepsMatch(makeDecoder([makeNode('y', 'Attention', ['x', 'present', 'present'], heads)], settings));
  await assertStepsMatch(
    makeDecoder([makeNode('y', 'Attention', ['x', 'present', 'present', 'mask'], heads)], settings),
  );
});

test('a position past the capacity fails in the runtime', async () => {
  const name = await assertStepsMatch(makeDecoder(cases['an index from the end'], { batch: 1 }));
  const session = await openSession(await server.exportGraph(name));
  const makeZeros = (dims) => makeFloats(Array(dims.reduce((a, b) => a * b)).fill(0), dims);
  const feed = { x: makeZeros([1, 1, WIDTH]), past: makeZeros([1, CAPACITY, WIDTH]), mask: makeZeros([1, CAPACITY]) };
  await assert.rejects(session.run({ ...feed, position: new ort.Tensor('int64', [BigInt(CAPACITY)], []) }), /out of/);
  await session.release();
});

test('a graph that cannot be padded is refused with the cause, and is unchanged', async () => {
  const identity = [makeNode('y', 'Identity', ['x'])];
  const refusals = [
    [/node "y".*would read the padding/, makeDecoder([makeNode('y', 'ReduceMean', ['present'], { axes: [1] })])],
    [/node "y".*would read the padding/, makeDecoder([makeNode('y', 'CumSum', ['mask', 'one'], { reverse: 1 })])],
    [/"y" is not a linear function/, makeDecoder([makeNode('y', 'NonZero', ['mask'])])],
    [/axis 0 of input "x" is dynamic.*set-shape/, makeDecoder(identity, { batch: 'batch' })],
    [/axis 1 of input "mask" is dynamic/, makeDecoder(identity), { masks: [] }],
    [/must exceed the 7 tokens/, makeDecoder(identity, { stepSize: 7 })],
    [/"x" is empty or in use/, makeDecoder(identity), { position: 'x' }],
    [/opset 12.*convert-opset/, makeDecoder(identity, { opset: 12 })],
    [/no growing cache/, makeGraph([makeTensor('x', [1])], identity, ['y'])],
  ];
  for (const [message, graph, params] of refusals) {
    const name = await server.submitGraph(graph);
    const passes = [{ name: 'static-cache', params: { capacity: CAPACITY, ...params } }];
    await server.assertError(422, message, 'POST', `/v1/graphs/${name}/passes`, { passes });
    assert.deepEqual(await server.querySql('SELECT count(*) FROM history WHERE graph = ?', name), [[1]]);
  }
});

test('set-shape takes globs, and a name overrides them', async () => {
  const names = ['past.0', 'past.1', 'past[2]', 'other'];
  const graph = makeGraph(
    names.map((name) => makeTensor(name, ['n'])),
    names.map((name, index) => makeNode(`y${index}`, 'Neg', [name])),
    names.map((_, index) => `y${index}`),
  );
  const name = await server.submitGraph(graph);
  await server.runPasses(name, {
    name: 'set-shape',
    params: { inputs: { 'past*': [4], 'past.1': [5], 'past[2]': [6] } },
  });
  const rows = await server.querySql(
    "SELECT shape FROM tensors WHERE graph = ? AND name GLOB 'y*' ORDER BY name",
    name,
  );
  assert.deepEqual(rows.flat(), ['[4]', '[5]', '[6]', '["n"]']);
  const passes = [{ name: 'set-shape', params: { inputs: { 'present*': [4] } } }];
  await server.assertError(400, /no input matches "present\*"/, 'POST', `/v1/graphs/${name}/passes`, { passes });
});
