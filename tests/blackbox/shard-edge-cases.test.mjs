// shard on empty axes, on differing sizes that share a symbol, and on values at the limits of their dtype.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import {
  countElements,
  makeConstant,
  makeGraph,
  makeInt64Vector,
  makeNode,
  makeScalar,
  makeTensor,
  makeWeights,
  Random,
} from '../support/graphs.mjs';
import { createFeed, ort, runModel } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';
import { assertShardedOutputs, assertShardedOutputsOnValidFeeds } from '../support/sharding.mjs';

const server = startSharedServer();
const [FLOAT32, FLOAT16] = [1, 10];

const createTensor = (shape, values = new Random(countElements(shape)).nextFloats(countElements(shape))) =>
  new ort.Tensor('float32', Float32Array.from(values), shape);
const createBatchFeeds = (...batches) =>
  batches.map(([a, b]) => ({ a: createTensor([a, 4]), b: createTensor([b, 4]) }));
const batchInputs = ['a', 'b'].map((name) => makeTensor(name, ['batch', 4]));

test('independent inputs that share a symbol keep their own sizes', async () => {
  const source = makeGraph(batchInputs, [makeNode('y', 'Relu', ['a']), makeNode('z', 'Tanh', ['b'])], ['y', 'z']);
  const feeds = createBatchFeeds([2, 5], [5, 0], [1, 4]);
  const { report } = await assertShardedOutputs(
    server,
    source,
    {},
    { feeds, expectedCollectives: 'AllGather AllGather' },
  );
  assert.deepEqual(report.stats.axes, { a: 0, b: 0 });
});

test('a size of 1 broadcasts against another size of its symbol, and nothing is gathered for it', async () => {
  const nodes = [
    makeNode('r', 'Neg', ['a']),
    makeNode('shape', 'Shape', ['b']),
    makeNode('expanded', 'Expand', ['r', 'shape']),
    makeNode('sum', 'Add', ['r', 'b']),
    makeNode('y', 'Mul', ['sum', 'expanded']),
  ];
  const feeds = createBatchFeeds([1, 5], [5, 1], [4, 4], [1, 0], [0, 1]);
  await assertShardedOutputs(
    server,
    makeGraph(batchInputs, nodes, ['y']),
    { devices: 3 },
    { feeds, expectedCollectives: 'AllGather' },
  );
});

test("a Reshape to another input's batch size stays sharded, and needs no collective if the sizes are assumed equal", async () => {
  const nodes = [
    makeNode('r', 'Neg', ['a']),
    makeNode('batch', 'Shape', ['b'], { end: 1 }),
    makeInt64Vector('rest', [-1, 2]),
    makeNode('target', 'Concat', ['batch', 'rest'], { axis: 0 }),
    makeNode('y', 'Reshape', ['r', 'target'], { allowzero: 1 }),
  ];
  const source = makeGraph(batchInputs, nodes, ['y']);
  const feeds = createBatchFeeds([5, 5], [5, 2], [2, 4], [7, 1], [1, 2]);
  await assertShardedOutputs(server, source, { devices: 3 }, { feeds, expectedCollectives: 'AllGather HaloExchange' });
  const params = { devices: 3, assume_equal_symbols: true };
  await assertShardedOutputs(server, source, params, { feeds: feeds.slice(0, 1), expectedCollectives: 'AllGather' });
});

test('a Concat stays sharded when an operand is empty and has another batch size', async () => {
  const inputs = [makeTensor('a', ['batch', 'past']), makeTensor('b', ['batch', 'sequence'])];
  const source = makeGraph(
    inputs,
    [makeNode('r', 'Neg', ['a']), makeNode('y', 'Concat', ['r', 'b'], { axis: 1 })],
    ['y'],
  );
  const feeds = [
    { a: createTensor([5, 2]), b: createTensor([5, 1]) },
    { a: createTensor([1, 0]), b: createTensor([5, 2]) },
    { a: createTensor([4, 3]), b: createTensor([7, 0]) },
    { a: createTensor([4, 0]), b: createTensor([7, 0]) },
  ];
  await assertShardedOutputs(server, source, { devices: 3 }, { feeds, expectedCollectives: 'AllGather' });
});

const emptyAxisCases = {
  Pad: [makeInt64Vector('pads', [1, 0, 0, 1, 0, 0]), makeNode('y', 'Pad', ['r', 'pads'])],
  'a mean': [makeNode('y', 'ReduceMean', ['r'], { axes: [0] })],
  'a product': [makeNode('y', 'ReduceProd', ['r'], { axes: [0] })],
  "a Gemm's bias": [
    makeNode('rows', 'Flatten', ['r'], { axis: 2 }),
    makeWeights('bias', [3]),
    makeNode('y', 'Gemm', ['rows', 'rows', 'bias'], { transA: 1 }),
  ],
  'interleaved shares': [
    makeNode('t', 'Transpose', ['r'], { perm: [1, 0, 2] }),
    makeInt64Vector('target', [-1, 3]),
    makeNode('y', 'Reshape', ['t', 'target']),
  ],
  DynamicQuantizeLinear: [makeNode('q', 'DynamicQuantizeLinear', ['r'], {}, { outputs: ['codes', 'y', 'zero'] })],
};

for (const [name, nodes] of Object.entries(emptyAxisCases))
  test(`empty axes keep the result of ${name}`, async () => {
    for (const opset of [11, 17]) {
      const source = makeGraph([makeTensor('x', ['n', 'm', 3])], [makeNode('r', 'Relu', ['x']), ...nodes], ['y'], {
        opset,
      });
      const sizes = [0, 1, 4].flatMap((n) => [0, 2].map((m) => ({ n, m })));
      await assertShardedOutputs(server, source, { devices: 3 }, { sizes });
    }
  });

// Each half of `h` sums to ±80000, which overflows float16.
const float16Cases = {
  MatMul: [0, makeNode('t', 'Transpose', ['h']), makeNode('sum', 'MatMul', ['t', 'ones'])],
  Gemm: [1, makeScalar('bias', 1, 'float16'), makeNode('sum', 'Gemm', ['h', 'ones', 'bias'], { transA: 1 })],
  Einsum: [0, makeNode('sum', 'Einsum', ['h', 'ones'], { equation: 'bi,bj->ij' })],
  ReduceSum: [0, makeNode('sum', 'ReduceSum', ['h'])],
  ReduceMean: [0, makeNode('sum', 'ReduceMean', ['h'])],
  Conv: [
    0,
    makeInt64Vector('target', [1, 4, 1]),
    makeNode('image', 'Reshape', ['h', 'target']),
    makeNode('filter', 'Reshape', ['ones', 'target']),
    makeNode('sum', 'Conv', ['image', 'filter']),
  ],
  'a scaled sum': [
    0,
    makeScalar('two', 2, 'float16'),
    makeNode('total', 'ReduceSum', ['h']),
    makeNode('sum', 'Mul', ['total', 'two']),
  ],
};

// Returns the dtype of each AllReduce.
async function getAllReduceDtypes(name) {
  await server.runPasses(name, 'infer-shapes');
  const { nodes } = JSON.parse(await server.exportGraph(name, 'json'));
  return nodes.filter(({ op }) => op.endsWith('AllReduce')).map(({ outputs }) => outputs[0].dtype);
}

for (const [name, [expected, ...nodes]] of Object.entries(float16Cases))
  test(`float16 partial sums of ${name} accumulate in float32`, async () => {
    const prefix = [
      makeNode('h', 'Cast', ['x'], { to: FLOAT16 }),
      makeConstant('ones', [1, 1, 1, 1], [4, 1], 'float16'),
    ];
    const source = makeGraph(
      [makeTensor('x', [4, 1])],
      [...prefix, ...nodes, makeNode('y', 'Cast', ['sum'], { to: FLOAT32 })],
      ['y'],
    );
    const graphName = await server.submitGraph(source);
    await server.runPasses(graphName, 'shard');
    assert.deepEqual(await getAllReduceDtypes(graphName), ['float32']);
    await server.runPasses(graphName, 'merge-ranks');
    const [{ y }] = await runModel(await server.exportGraph(graphName), {
      x: createTensor([4, 1], [4e4, 4e4, -4e4, -4e4]),
    });
    assert.deepEqual([...y.data], [expected]);
  });

test('a bfloat16 sum and a float16 gradient are reduced in float32', async () => {
  const makeShardedPort = (name) => ({ name, attrs: { cut_info: [1, 0] } });
  const gradient = { name: 'y', dtype: 'float16', attrs: { cut_info: [0], gradient: 1 } };
  const sources = [
    makeGraph([makeTensor('x', ['n', 3], 'bfloat16')], [makeNode('y', 'ReduceMean', ['x'])], ['y']),
    makeGraph(
      [makeTensor('x', ['n', 3], 'float16')],
      [makeNode('g', 'Grad', [makeShardedPort('x')], {}, { outputs: [gradient] })],
      ['y'],
    ),
  ];
  for (const source of sources) {
    const name = await server.submitGraph(source);
    await server.runPasses(name, 'shard');
    assert.deepEqual(await getAllReduceDtypes(name), ['float32']);
    const { nodes } = JSON.parse(await server.exportGraph(name, 'json'));
    assert.equal(nodes.find(({ outputs }) => outputs?.[0].name === 'y').outputs[0].dtype, source.inputs[0].dtype);
  }
});

test('the second output of a float16 loss keeps its dtype', async () => {
  const nodes = [
    makeNode('h', 'Cast', ['x'], { to: FLOAT16 }),
    makeNode('labels', 'ArgMax', ['x'], { axis: 1, keepdims: 0 }),
    makeNode('loss', 'SoftmaxCrossEntropyLoss', ['h', 'labels'], {}, { outputs: ['mean', 'log'] }),
    makeNode('sum', 'Add', ['mean', 'log']),
    makeNode('y', 'Cast', ['sum'], { to: FLOAT32 }),
  ];
  const source = makeGraph([makeTensor('x', ['n', 3])], nodes, ['y']);
  const params = { devices: 3 };
  const feeds = [2, 7].map((n) => createFeed(source, { n }));
  assert.equal(await assertShardedOutputsOnValidFeeds(server, { source, params, feeds, tolerance: 1e-2 }), 2);
});

test('a NaN at any index gives the maximum and minimum of the original', async () => {
  const source = makeGraph(
    [makeTensor('x', [6, 1])],
    [makeNode('r', 'Neg', ['x']), makeNode('max', 'ReduceMax', ['r']), makeNode('min', 'ReduceMin', ['r'])],
    ['max', 'min'],
  );
  const values = [3, 1, 4, 2, 6, 0];
  const feeds = values.map((_, index) => ({ x: createTensor([6, 1], values.with(index, Number.NaN)) }));
  await assertShardedOutputs(server, source, {}, { feeds, expectedCollectives: 'AllGather' });
  await assertShardedOutputs(server, source, { exact: false }, { expectedCollectives: 'AllReduce AllReduce' });
});

test('an item of SplitToSequence with keepdims=0 is not sliced by a guessed rank', async () => {
  const nodes = [
    makeScalar('one', 1, 'int64'),
    makeNode('items', 'SplitToSequence', ['x', 'one'], { axis: 0, keepdims: 0 }),
    makeNode('item', 'SequenceAt', ['items', 'one']),
    makeNode('r', 'Relu', ['w']),
    makeNode('sum', 'Add', ['item', 'r']),
    makeInt64Vector('flat', [-1]),
    makeNode('y', 'Reshape', ['sum', 'flat']),
  ];
  await assertShardedOutputs(
    server,
    makeGraph([makeTensor('x', [2, 4, 3]), makeTensor('w', [4, 3])], nodes, ['y']),
    {},
  );
});

test('the mean of one row is exact, so that centering gives 0', async () => {
  const nodes = [
    makeNode('mean', 'ReduceMean', ['x'], { axes: [0] }),
    makeNode('d', 'Sub', ['x', 'mean']),
    makeNode('y', 'Sign', ['d']),
  ];
  const source = makeGraph([makeTensor('x', ['n', 64])], nodes, ['y'], { opset: 17 });
  await assertShardedOutputs(
    server,
    source,
    { devices: 3 },
    { sizes: [{ n: 1 }], expectedCollectives: 'AllGather AllReduce' },
  );
});

test('a strided pool keeps its result at a height below its window', async () => {
  for (const op of ['MaxPool', 'AveragePool']) {
    const nodes = [makeNode('r', 'Neg', ['x']), makeNode('y', op, ['r'], { kernel_shape: [3], strides: [3] })];
    const source = makeGraph([makeTensor('x', [1, 2, 'height'])], nodes, ['y']);
    await assertShardedOutputs(
      server,
      source,
      { axes: { x: 2 } },
      { sizes: [1, 2, 3, 7].map((height) => ({ height })) },
    );
  }
});
