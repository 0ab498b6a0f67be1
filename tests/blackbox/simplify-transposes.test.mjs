// transpose-chain moves Transposes through other operators. PASSBOOK_SEEDS=5000 runs more random graphs.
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
  Random,
} from '../support/graphs.mjs';
import { listSeeds } from '../support/random-graph.mjs';
import { assertRewrite, assertSameBehaviour, createFeed } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const x = makeTensor('x', [2, 3, 4, 5]);
const makeTranspose = (name, input, perm) => makeNode(name, 'Transpose', [input], { perm });
const toChannelsLast = makeTranspose('t', 'x', [0, 2, 3, 1]);
const toChannelsFirst = makeTranspose('y', 'm', [0, 3, 1, 2]);
const makeNodesWithInts = (name, op, input, lists, attrs) => [
  ...lists.map((list, i) => makeInt64Vector(`${name}.${i}`, list)),
  makeNode(name, op, [input, ...lists.map((_, i) => `${name}.${i}`)], attrs),
];
const makeResizeNodes = (scales, mode) => [
  makeConstant('s', scales, [4]),
  makeNode('m', 'Resize', ['t', '', 's'], { mode }),
];
const assertSimplified = (
  nodes,
  expectedOperators,
  { opset = 18, outputs = [nodes.at(-1).name], pass = 'simplify' } = {},
) => assertRewrite(server, pass, makeGraph([x], nodes, outputs, { opset }), expectedOperators);

test('Transposes cancel around each operator that commutes with them', async () => {
  const quantisationParameters = [makeWeights('s', [3], 0.01, 0.05), makeConstant('z', [1, 2, 3], [3], 'int8')];
  for (const [nodes, expectedOperators, opset] of [
    [[makeWeights('c', [3]), makeNode('a', 'Mul', ['t', 'c']), makeNode('m', 'Max', ['a', 't'])], 'Max Mul'],
    [[makeWeights('c', [5, 3]), makeNode('m', 'PRelu', ['t', 'c'])], 'PRelu'],
    [[makeNode('m', 'Softmax', ['t'])], 'Softmax'],
    [[makeWeights('c', [2, 4, 5, 1]), makeNode('m', 'Concat', ['t', 'c'], { axis: -1 })], 'Concat'],
    [
      [
        makeNode('a', 'Split', ['t'], { axis: 1, num_outputs: 2 }, { outputs: ['a', 'b'] }),
        makeNode('m', 'Sub', ['a', 'b']),
      ],
      'Split Sub',
    ],
    [
      makeNodesWithInts('m', 'Slice', 't', [
        [0, 1],
        [1, 3],
      ]),
      'Slice',
    ],
    [[makeNode('m', 'Slice', ['t'], { starts: [1], ends: [3], axes: [3] })], 'Slice', 9],
    [makeNodesWithInts('m', 'Pad', 't', [[0, 1, 2, 0, 0, 2, 1, 0]], { mode: 'reflect' }), 'Pad'],
    [[makeNode('m', 'Pad', ['t'], { pads: [0, 1, 2, 3, 0, 2, 1, 0] })], 'Pad', 10],
    [makeNodesWithInts('m', 'Tile', 't', [[1, 2, 1, 3]]), 'Tile'],
    [makeNodesWithInts('m', 'Gather', 't', [[2, 0]], { axis: 3 }), 'Gather'],
    [makeNodesWithInts('m', 'ReduceSum', 't', [[1, -2]]), 'ReduceSum'],
    [[makeNode('m', 'ReduceMax', ['t'], { axes: [1] })], 'ReduceMax', 11],
    [[makeScalar('axis', 1, 'int64'), makeNode('m', 'CumSum', ['t', 'axis'])], 'CumSum'],
    [[makeInt64Vector('k', [2]), makeNode('m', 'TopK', ['t', 'k'], {}, { outputs: ['m', 'indices'] })], 'TopK'],
    [[makeNode('m', 'LpNormalization', ['t'])], 'LpNormalization'],
    [makeResizeNodes([1, 2, 3, 1], 'linear'), 'Resize'],
    [[makeInt64Vector('s', [2, 8, 5, 6]), makeNode('m', 'Resize', ['t', '', '', 's'])], 'Resize'],
    [
      [
        ...quantisationParameters,
        makeNode('q', 'QuantizeLinear', ['t', 's', 'z'], { axis: 3 }),
        makeNode('m', 'DequantizeLinear', ['q', 's', 'z'], { axis: -1 }),
      ],
      'DequantizeLinear QuantizeLinear',
    ],
  ])
    await assertSimplified([toChannelsLast, ...nodes, toChannelsFirst], expectedOperators, { opset });
});

test('a reduction absorbs a Transpose, and the report counts it', async () => {
  const { report } = await assertSimplified(
    [toChannelsLast, makeNode('y', 'ArgMax', ['t'], { axis: 3, keepdims: 0 })],
    'ArgMax',
  );
  assert.deepEqual(report.stats.rules, { 'transpose-chain': 1 });
});

test('the Transposes of two operands become one, which keeps the name of the output', () =>
  assertSimplified(
    [
      toChannelsLast,
      makeNode('e', 'Exp', ['x']),
      makeTranspose('u', 'e', [0, 2, 3, 1]),
      makeNode('y', 'Add', ['t', 'u']),
    ],
    'Add Exp Transpose',
  ));

test('Transposes stay where moving them is wrong, saves nothing or is not allowed', async () => {
  const softmax = [toChannelsLast, makeNode('m', 'Softmax', ['t'], { axis: 2 }), toChannelsFirst];
  await assertSimplified(softmax, 'Softmax Transpose Transpose', { opset: 12 });
  await assertSimplified(softmax, 'Softmax Transpose Transpose', {
    pass: { name: 'simplify', params: { keep: ['m'] } },
  });
  await assertSimplified(softmax, 'Softmax Transpose Transpose', { outputs: ['t', 'm', 'y'] });
  await assertSimplified([toChannelsLast, makeNode('y', 'Relu', ['t'])], 'Relu Transpose');
  await assertSimplified(
    [toChannelsLast, ...makeResizeNodes([1, 1, 2, 2], 'cubic'), toChannelsFirst],
    'Resize Transpose Transpose',
  );
  const centring = [makeNode('mean', 'ReduceMean', ['t'], { axes: [-1] }), makeNode('m', 'Sub', ['t', 'mean'])];
  await assertSimplified([toChannelsLast, ...centring, toChannelsFirst], 'ReduceMean Sub Transpose Transpose', {
    opset: 13,
  });
});

// Every axis has the size 2 or 1, so any two tensors broadcast, and a wrong axis changes the values.
function createRandomLayoutGraph(seed) {
  const random = new Random(seed);
  const tensors = [{ name: 'x', shape: [2, 2, 2, 2] }];
  const nodes = [];
  const preferredPermutation = random.shuffleItems([0, 1, 2, 3]);
  for (let i = 0; i < 10; i++) {
    const name = `n${i}`;
    const [{ name: input, shape }, other] = [random.pickItem(tensors.slice(-3)), random.pickItem(tensors)];
    const axis = random.nextInteger(0, shape.length - 1);
    const resizeAxis = (...sizes) => shape.toSpliced(axis, 1, ...sizes);
    const broadcast = (sizes) =>
      Array.from({ length: Math.max(shape.length, sizes.length) }, (_, j) =>
        Math.max(shape.at(-1 - j) ?? 1, sizes.at(-1 - j) ?? 1),
      ).reverse();
    const addTranspose = () => {
      const inverse = preferredPermutation.map((_, j) => preferredPermutation.indexOf(j));
      const arbitrary = random.shuffleItems([...shape.keys()]);
      const perm = shape.length === 4 ? random.pickItem([preferredPermutation, inverse, arbitrary]) : arbitrary;
      return [[makeTranspose(name, input, perm)], perm.map((j) => shape[j])];
    };
    const constantShape = shape.slice(axis).map(() => random.nextInteger(1, 2));
    const keepdims = shape.length < 3 || random.nextBoolean(0.5);
    const [created, resultShape] = random.pickItem([
      ...Array(6).fill(addTranspose),
      () => [[makeNode(name, 'Tanh', [input])], shape],
      () => [[makeNode(name, 'Sub', [input, other.name])], broadcast(other.shape)],
      () => [[makeNode(name, 'Max', [other.name, input])], broadcast(other.shape)],
      () => [
        [makeWeights(`${name}.c`, constantShape), makeNode(name, 'Mul', [`${name}.c`, input])],
        broadcast(constantShape),
      ],
      () => [[makeNode(name, 'Softmax', [input], { axis })], shape],
      () => [
        makeNodesWithInts(name, 'ReduceMax', input, [[axis]], { keepdims: Number(keepdims) }),
        keepdims ? resizeAxis(1) : resizeAxis(),
      ],
      () => [makeNodesWithInts(name, 'Slice', input, [[-1], [2], [axis]]), resizeAxis(1)],
      () => [makeNodesWithInts(name, 'Unsqueeze', input, [[axis]]), resizeAxis(1, shape[axis])],
      () => [makeNodesWithInts(name, 'Expand', input, [resizeAxis(2)]), resizeAxis(2)],
      () =>
        shape.length > 2 && shape[axis] === 1
          ? [makeNodesWithInts(name, 'Squeeze', input, [[axis]]), resizeAxis()]
          : addTranspose(),
      () =>
        shape.length > 2
          ? [
              [makeScalar(`${name}.i`, -1, 'int64'), makeNode(name, 'Gather', [input, `${name}.i`], { axis })],
              resizeAxis(),
            ]
          : addTranspose(),
    ])();
    nodes.push(...created);
    tensors.push({ name, shape: resultShape });
  }
  const isOutput = ({ name }) => !nodes.some(({ inputs }) => inputs?.includes(name)) || random.nextBoolean(0.1);
  return makeGraph(
    [makeTensor('x', tensors[0].shape)],
    nodes,
    tensors
      .slice(1)
      .filter(isOutput)
      .map(({ name }) => name),
    { opset: 18 },
  );
}

test('random graphs with Transposes keep their outputs, gain no operator, and reach a fixed point', async () => {
  for (const seed of listSeeds(100)) {
    const source = createRandomLayoutGraph(seed);
    const name = await server.submitGraph(source);
    const report = await server.runPasses(name, 'simplify');
    await assertSameBehaviour(server, name, [createFeed(source, {}, seed)]).catch((error) =>
      assert.fail(`seed ${seed}: ${error.message}`),
    );
    assert.ok(report.after.operator_count <= report.before.operator_count, `seed ${seed}`);
    assert.equal((await server.runPasses(name, 'simplify')).passes[0].changed, false, `seed ${seed}`);
  }
});
