// Each sharding rule: where it propagates the sharding and where it must gather.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import {
  makeConstant,
  makeGraph,
  makeInt64Vector,
  makeNode,
  makeScalar,
  makeTensor,
  makeWeights,
} from '../support/graphs.mjs';
import { createFeed } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';
import { assertShardedOutputs, assertShardedOutputsOnValidFeeds } from '../support/sharding.mjs';

const server = startSharedServer();
const makeOutputNode = (op, inputs, attrs, overrides) => makeNode('y', op, inputs, attrs, overrides);
const makeWeightNode = (...shape) => makeWeights('w', shape);
const makeListConstant = (...values) => makeInt64Vector('list', values);
const contrib = { domain: 'com.microsoft' };
const quantiser = [makeScalar('scale', 0.02), makeScalar('zero', 100, 'uint8')];
const quantised = ['scale', 'zero'];
const indices = makeNode('i', 'ArgMax', ['x'], { axis: -1 });
const rows = [makeNode('s', 'Shape', ['x'], { end: 1 })];

// `x` has `shape`, and is sharded on the axis with 'n', which is 5 or symbolic. The nodes compute `y`. "follows": y is
// sharded too. "reduces": y requires an AllReduce. "gathers": a node requires x replicated.
const cases = {
  follows: {
    broadcast: [['n', 3], makeWeightNode(2, 1, 3), makeOutputNode('Add', ['w', 'x'])],
    'a whole operand': [[5, 3], makeWeightNode(5, 1), makeOutputNode('Mul', ['w', 'x'])],
    CastLike: [
      ['n', 3],
      makeWeightNode(3),
      makeNode('like', 'CastLike', ['w', 'x']),
      makeOutputNode('Add', ['x', 'like']),
    ],
    Transpose: [[2, 'n', 3], makeOutputNode('Transpose', ['x'], { perm: [2, 0, 1] })],
    'Reshape that merges': [['n', 4, 3], makeListConstant(-1, 3), makeOutputNode('Reshape', ['x', 'list'])],
    'Reshape with a static size': [[5, 12], makeListConstant(5, 4, 3), makeOutputNode('Reshape', ['x', 'list'])],
    'Reshape to a computed shape': [
      ['n', 12],
      ...rows,
      makeListConstant(4, 3),
      makeNode('to', 'Concat', ['s', 'list'], { axis: 0 }),
      makeOutputNode('Reshape', ['x', 'to']),
    ],
    'Reshape that interleaves': [[2, 'n', 3], makeListConstant(-1, 3), makeOutputNode('Reshape', ['x', 'list'])],
    'an interleaved share of a whole operand': [
      [2, 5, 3],
      makeListConstant(10, 3),
      makeWeightNode(10, 1),
      makeNode('flat', 'Reshape', ['x', 'list']),
      makeOutputNode('Add', ['flat', 'w']),
    ],
    Flatten: [['n', 2, 3], makeOutputNode('Flatten', ['x'], { axis: 2 })],
    Unsqueeze: [['n', 3], makeListConstant(0, 2), makeOutputNode('Unsqueeze', ['x', 'list'])],
    Squeeze: [[1, 'n', 3], makeListConstant(0), makeOutputNode('Squeeze', ['x', 'list'])],
    Expand: [
      ['n', 1],
      ...rows,
      makeListConstant(4),
      makeNode('to', 'Concat', ['list', 's', 'list'], { axis: 0 }),
      makeOutputNode('Expand', ['x', 'to']),
    ],
    Tile: [['n', 2], makeListConstant(1, 3), makeOutputNode('Tile', ['x', 'list'])],
    Concat: [[5, 2], makeWeightNode(5, 3), makeOutputNode('Concat', ['w', 'x'], { axis: 1 })],
    Split: [['n', 4], makeNode('halves', 'Split', ['x'], { axis: 1, num_outputs: 2 }, { outputs: ['a', 'y'] })],
    'Gather of data': [[3, 'n'], makeScalar('at', 1, 'int64'), makeOutputNode('Gather', ['x', 'at'])],
    'Gather by indices': [['n', 3], indices, makeWeightNode(2, 3), makeOutputNode('Gather', ['w', 'i'], { axis: 1 })],
    GatherElements: [['n', 3], indices, makeOutputNode('GatherElements', ['x', 'i'], { axis: 1 })],
    GatherND: [['n', 3], indices, makeOutputNode('GatherND', ['x', 'i'], { batch_dims: 1 })],
    ScatterElements: [
      ['n', 3],
      indices,
      makeNode('u', 'Cast', ['i'], { to: 1 }),
      makeOutputNode('ScatterElements', ['x', 'i', 'u'], { axis: 1 }),
    ],
    OneHot: [
      ['n', 3],
      indices,
      makeListConstant(3),
      makeWeightNode(2),
      makeOutputNode('OneHot', ['i', 'list', 'w'], { axis: 0 }),
    ],
    Softmax: [[3, 'n'], makeOutputNode('Softmax', ['x'], { axis: 0 })],
    CumSum: [['n', 3], makeScalar('axis', 1, 'int64'), makeOutputNode('CumSum', ['x', 'axis'])],
    TopK: [['n', 3], makeListConstant(2), makeNode('top', 'TopK', ['x', 'list'], {}, { outputs: ['v', 'y'] })],
    Trilu: [['n', 3, 3], makeOutputNode('Trilu', ['x'])],
    LayerNormalization: [[2, 'n', 3], makeWeightNode(3), makeOutputNode('LayerNormalization', ['x', 'w'])],
    BatchNormalization: [
      [2, 3, 'n'],
      makeWeights('w', [3], 1, 2),
      makeOutputNode('BatchNormalization', ['x', 'w', 'w', 'w', 'w']),
    ],
    InstanceNormalization: [['n', 2, 4], makeWeightNode(2), makeOutputNode('InstanceNormalization', ['x', 'w', 'w'])],
    'a reduction of other axes': [
      [2, 3, 'n'],
      makeListConstant(1),
      makeOutputNode('ReduceSum', ['x', 'list'], { keepdims: 0 }),
    ],
    'MatMul by rows': [[2, 'n', 3], makeWeightNode(3, 4), makeOutputNode('MatMul', ['x', 'w'])],
    'MatMul by columns': [[3, 'n'], makeWeightNode(2, 4, 3), makeOutputNode('MatMul', ['w', 'x'])],
    'MatMul by batch': [[5, 2, 3], makeWeightNode(2, 5, 3, 4), makeOutputNode('MatMul', ['x', 'w'])],
    'MatMul with a vector': [[2, 'n', 3], makeWeightNode(3), makeOutputNode('MatMul', ['x', 'w'])],
    Gemm: [
      [3, 5],
      makeWeightNode(3, 4),
      makeWeights('c', [5, 4]),
      makeOutputNode('Gemm', ['x', 'w', 'c'], { transA: 1 }),
    ],
    Einsum: [['n', 2, 3], makeOutputNode('Einsum', ['x', 'x'], { equation: '...ij, ...kj -> i...k' })],
    LSTM: [
      [2, 'n', 3],
      makeWeightNode(1, 8, 3),
      makeWeights('r', [1, 8, 2]),
      makeOutputNode('LSTM', ['x', 'w', 'r'], { hidden_size: 2 }),
    ],
    DepthToSpace: [[1, 4, 'n', 2], makeOutputNode('DepthToSpace', ['x'], { blocksize: 2 })],
    'Resize to sizes': [
      [5, 1, 2, 2],
      makeListConstant(5, 1, 3, 5),
      makeOutputNode('Resize', ['x', '', '', 'list'], { mode: 'linear' }),
    ],
    Attention: [['n', 2, 3, 4], makeWeightNode(3, 3), makeOutputNode('Attention', ['x', 'x', 'x', 'w'])],
    MultiHeadAttention: [['n', 3, 4], makeOutputNode('MultiHeadAttention', ['x', 'x', 'x'], { num_heads: 2 }, contrib)],
    SkipLayerNormalization: [
      ['n', 3, 4],
      makeWeightNode(4),
      makeOutputNode('SkipLayerNormalization', ['x', 'x', 'w'], {}, contrib),
    ],
    'the quantised layers of ONNX Runtime': [
      ['n', 2, 4, 4],
      ...quantiser,
      makeConstant('w', [1, 2, 3, 4, 5, 6, 7, 8], [4, 2], 'uint8'),
      makeNode('q', 'QuantizeLinear', ['x', ...quantised]),
      makeNode('joined', 'QLinearConcat', [...quantised, 'q', ...quantised, 'q', ...quantised], { axis: 1 }, contrib),
      makeNode(
        'pooled',
        'QLinearAveragePool',
        ['joined', ...quantised, ...quantised],
        { kernel_shape: [2, 2] },
        contrib,
      ),
      makeNode('mean', 'QLinearGlobalAveragePool', ['pooled', ...quantised, ...quantised], {}, contrib),
      makeNode('flat', 'Flatten', ['mean']),
      makeNode('dense', 'QGemm', ['flat', ...quantised, 'w', ...quantised, '', ...quantised], {}, contrib),
      makeNode('soft', 'QLinearSoftmax', ['dense', ...quantised, ...quantised], { axis: -1, opset: 13 }, contrib),
      makeOutputNode('DequantizeLinear', ['soft', ...quantised]),
    ],
    'quantised MatMul': [
      ['n', 2],
      ...quantiser,
      makeConstant('w', [1, 2, 3, 4], [2, 2], 'uint8'),
      makeNode('q', 'QuantizeLinear', ['x', ...quantised]),
      makeNode('p', 'QLinearMatMul', ['q', ...quantised, 'w', ...quantised, ...quantised]),
      makeOutputNode('DequantizeLinear', ['p', ...quantised]),
    ],
  },
  reduces: {
    ...Object.fromEntries(
      ['Sum', 'Mean', 'Prod', 'L1', 'L2', 'SumSquare'].map((kind) => [
        `Reduce${kind}`,
        [[2, 'n', 3], makeListConstant(1, 2), makeOutputNode(`Reduce${kind}`, ['x', 'list'], { keepdims: 0 })],
      ]),
    ),
    'a sum of integers': [['n', 3], indices, makeOutputNode('ReduceSum', ['i'])],
    'a maximum of integers': [['n', 3], indices, makeOutputNode('ReduceMax', ['i'])],
    MatMul: [['n', 3], makeNode('t', 'Transpose', ['x']), makeOutputNode('MatMul', ['t', 'x'])],
    'Gemm, whose bias counts once': [
      ['n', 3],
      makeWeightNode(3),
      makeOutputNode('Gemm', ['x', 'x', 'w'], { transA: 1 }),
    ],
    'Conv over channels': [
      [1, 5, 4],
      makeWeightNode(2, 5, 3),
      makeWeights('b', [2]),
      makeOutputNode('Conv', ['x', 'w', 'b']),
    ],
    Einsum: [['n', 3], makeOutputNode('Einsum', ['x', 'x'], { equation: 'bi,bj->ij' })],
    'a mean loss': [
      ['n', 3],
      makeNode('i', 'ArgMin', ['x'], { axis: 1, keepdims: 0 }),
      makeOutputNode('SoftmaxCrossEntropyLoss', ['x', 'i']),
    ],
    'two sums that are scaled and added': [
      ['n', 3],
      makeScalar('two', 2),
      makeNode('a', 'ReduceSum', ['x']),
      makeNode('b', 'ReduceL1', ['x']),
      makeNode('c', 'Mul', ['two', 'b']),
      makeOutputNode('Sub', ['a', 'c']),
    ],
    'a sum with a bias': [
      ['n', 3],
      makeScalar('two', 2),
      makeNode('a', 'ReduceSum', ['x']),
      makeOutputNode('Add', ['a', 'two']),
    ],
  },
  gathers: {
    Softmax: [['n', 3], makeOutputNode('Softmax', ['x'], { axis: 0 })],
    LayerNormalization: [[2, 5], makeWeightNode(5), makeOutputNode('LayerNormalization', ['x', 'w'])],
    InstanceNormalization: [
      [1, 2, 'n', 2],
      makeWeightNode(2),
      makeOutputNode('InstanceNormalization', ['x', 'w', 'w']),
    ],
    Concat: [['n', 3], makeOutputNode('Concat', ['x', 'x'], { axis: 0 })],
    Gather: [['n', 3], makeListConstant(0, -1), makeOutputNode('Gather', ['x', 'list'])],
    Tile: [['n', 2], makeListConstant(2, 1), makeOutputNode('Tile', ['x', 'list'])],
    Trilu: [['n', 3], makeOutputNode('Trilu', ['x'])],
    CumSum: [['n', 3], makeScalar('axis', 0, 'int64'), makeOutputNode('CumSum', ['x', 'axis'])],
    ArgMax: [['n', 3], makeOutputNode('ArgMax', ['x'])],
    'a maximum of floats': [['n', 3], makeOutputNode('ReduceMax', ['x'])],
    'a minimum of floats': [['n', 3], makeOutputNode('ReduceMin', ['x'])],
    GlobalMaxPool: [[1, 2, 'n', 3], makeOutputNode('GlobalMaxPool', ['x'])],
    'a Cast to float8': [['n', 3], makeNode('q', 'Cast', ['x'], { to: 17 }), makeOutputNode('Cast', ['q'], { to: 1 })],
    'a mean of integers': [['n', 3], indices, makeOutputNode('ReduceMean', ['i'])],
    'a mean that is quantised': [
      ['n', 3],
      ...quantiser,
      makeNode('mean', 'ReduceMean', ['x']),
      makeOutputNode('QuantizeLinear', ['mean', ...quantised]),
    ],
    'a scale for each row': [
      [5, 3],
      makeWeights('w', [5], 0.01, 0.1),
      makeOutputNode('QuantizeLinear', ['x', 'w'], { axis: 0 }),
    ],
    'Squeeze without axes': [[5, 1], makeOutputNode('Squeeze', ['x'])],
    'Reshape across rows': [[5, 2], makeListConstant(2, 5), makeOutputNode('Reshape', ['x', 'list'])],
    'a diagonal': [[5, 5], makeOutputNode('Einsum', ['x'], { equation: 'ii->i' })],
    'the steps of an LSTM': [
      ['n', 1, 3],
      makeWeightNode(1, 8, 3),
      makeWeights('r', [1, 8, 2]),
      makeOutputNode('LSTM', ['x', 'w', 'r'], { hidden_size: 2 }),
    ],
    "MaxPool's indices": [
      ['n', 1, 4],
      makeNode('pool', 'MaxPool', ['x'], { kernel_shape: [2] }, { outputs: ['v', 'y'] }),
    ],
    'an operator without a rule': [['n', 3], makeOutputNode('NonZero', ['x'])],
  },
};

// ONNX Runtime crashes on the original graph.
const CRASHES_ON_EMPTY_INPUT = ['Einsum', 'InstanceNormalization', 'LSTM'];

async function assertShardingOutcome(outcome, [shape, ...nodes], size, devices) {
  const axis = shape.findIndex((entry) => entry === 'n' || entry === 5);
  const input = makeTensor(
    'input',
    shape.map((entry) => (entry === 'n' ? size : entry)),
  );
  const source = makeGraph([input], [makeNode('x', 'Neg', ['input']), ...nodes], ['y'], { opset: 23 });
  const sizes = [{ n: 1 }, { n: 3 }, { n: 8 }];
  const expectedCollectives = { reduces: 'AllReduce', gathers: 'AllGather' }[outcome];
  const { report } = await assertShardedOutputs(
    server,
    source,
    { devices, axes: { input: axis } },
    { expectedCollectives, sizes },
  );
  assert.equal(report.notes?.length ?? 0, outcome === 'gathers' ? 1 : 0, JSON.stringify(report.notes));
  if (size !== 'n' || nodes.some(({ op }) => CRASHES_ON_EMPTY_INPUT.includes(op))) return;
  const params = { devices, axes: { input: axis } };
  await assertShardedOutputsOnValidFeeds(server, { source, params, feeds: [createFeed(source, { n: 0 })] });
}

for (const [outcome, group] of Object.entries(cases))
  for (const [name, description] of Object.entries(group))
    test(`${name} ${outcome}`, async () => {
      await assertShardingOutcome(outcome, description, 5, 3);
      if (description[0].includes('n')) await assertShardingOutcome(outcome, description, 'n', 4);
    });

test('Shape and Size give the unsharded size, and gather nothing', async () => {
  const nodes = [
    makeNode('r', 'Relu', ['x']),
    makeNode('shape', 'Shape', ['r']),
    makeNode('tail', 'Shape', ['r'], { start: 1 }),
    makeNode('head', 'Shape', ['r'], { end: 2 }),
    makeNode('size', 'Size', ['r']),
  ];
  const source = makeGraph([makeTensor('x', ['n', 3, 'm'])], nodes, ['shape', 'tail', 'head', 'size']);
  await assertShardedOutputs(server, source, { devices: 3 }, { expectedCollectives: '', sizes: [{ n: 7 }] });
});

test('DynamicQuantizeLinear computes its range over all devices', async () => {
  const quantize = makeNode('quantize', 'DynamicQuantizeLinear', ['r'], {}, { outputs: ['q', ...quantised] });
  const source = makeGraph([makeTensor('x', ['n', 3])], [makeNode('r', 'Neg', ['x']), quantize], ['q', ...quantised]);
  const expectedCollectives = 'AllGather AllReduce AllReduce';
  await assertShardedOutputs(server, source, { devices: 3 }, { expectedCollectives, sizes: [{ n: 2 }, { n: 7 }] });
});

test('rows move to adjacent devices when a Reshape groups them', async () => {
  const source = makeGraph(
    [makeTensor('x', [12])],
    [makeNode('r', 'Neg', ['x']), makeListConstant(3, 4), makeOutputNode('Reshape', ['r', 'list'])],
    ['y'],
  );
  await assertShardedOutputs(server, source, { devices: 2 }, { expectedCollectives: 'AllGather HaloExchange' });
});

test('sizes that are not provably equal may still be broadcast', async () => {
  const source = makeGraph(
    [makeTensor('a', ['p', 2]), makeTensor('b', ['q', 2])],
    [makeOutputNode('Add', ['a', 'b'])],
    ['y'],
  );
  const sizes = [
    { p: 5, q: 5 },
    { p: 1, q: 5 },
    { p: 5, q: 1 },
  ];
  await assertShardedOutputs(server, source, { devices: 3 }, { expectedCollectives: 'AllGather', sizes });
});
