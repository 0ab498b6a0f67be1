// The rules of simplify that compute or move constants: in every float dtype, quantised, and across scopes.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import {
  countElements,
  makeConstant,
  makeGraph,
  makeIfNode,
  makeNode,
  makeScalar,
  makeTensor,
  makeWeights,
  Random,
} from '../support/graphs.mjs';
import { createControlFlowGraph } from '../support/random-flow.mjs';
import { listSeeds } from '../support/random-graph.mjs';
import { assertRewrite, assertSameBehaviour, assertSameOutputs, createFeed, runModel } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const DTYPE_NUMBERS = { float32: 1, float16: 10, float64: 11, bfloat16: 16 };
const simplifyWith = (params) => ({ name: 'simplify', params });
const makeChain = (shape, nodes, opset = 21) =>
  makeGraph([makeTensor('x', shape)], nodes, [nodes.at(-1).name], { opset });
const makeTypedWeights = (name, shape, dtype, low, high) =>
  makeConstant(name, new Random(name.charCodeAt(0)).nextFloats(countElements(shape), low, high), shape, dtype);

// Simplifies `nodes`, which compute "y" from "input" in `dtype`. `expectedOperators` omits the Casts around them.
async function assertTypedRewrite(dtype, shape, nodes, expectedOperators) {
  const source = makeChain(shape, [
    makeNode('input', 'Cast', ['x'], { to: DTYPE_NUMBERS[dtype] }),
    ...nodes,
    makeNode('output', 'Cast', ['y'], { to: 1 }),
  ]);
  const { name } = await assertRewrite(
    server,
    'simplify',
    source,
    ['Cast', 'Cast', ...expectedOperators].sort().join(' '),
    { runs: false },
  );
  // ONNX Runtime has no arithmetic in bfloat16.
  if (dtype === 'bfloat16') return;
  const [[expected], [actual]] = [
    await runModel(await server.exportGraph(name, 'onnx', 1), createFeed(source)),
    await runModel(await server.exportGraph(name), createFeed(source)),
  ];
  assertSameOutputs(actual, expected, dtype === 'float16' ? 4e-3 : 1e-7);
}

const makeScaledProduct = (dtype, scales) => [
  makeTypedWeights('w', [4, 2], dtype),
  makeConstant('s', scales, [2], dtype),
  makeNode('p', 'MatMul', ['input', 'w']),
  makeNode('y', 'Mul', ['p', 's']),
];

test('scales and biases fold into weights of every float dtype', async () => {
  for (const dtype of ['float16', 'bfloat16', 'float64']) {
    await assertTypedRewrite(dtype, [3, 4], makeScaledProduct(dtype, [0.3, 7]), ['MatMul']);
    const biased = [
      makeTypedWeights('w', [4, 2], dtype),
      makeTypedWeights('b', [2], dtype),
      makeNode('p', 'MatMul', ['input', 'w']),
      makeNode('y', 'Add', ['p', 'b']),
    ];
    await assertTypedRewrite(dtype, [3, 4], biased, ['Gemm']);
  }
  for (const op of ['Conv', 'ConvTranspose']) {
    const nodes = [
      makeTypedWeights('w', [4, 2, 3], 'float16'),
      ...['scale', 'bias'].map((name) => makeTypedWeights(name, [4], 'float16')),
      ...['mean', 'variance'].map((name) => makeTypedWeights(name, [4], 'float16', 0.5, 2)),
      makeNode('c', op, ['input', 'w'], { group: 2 }),
      makeNode('y', 'BatchNormalization', ['c', 'scale', 'bias', 'mean', 'variance']),
    ];
    await assertTypedRewrite('float16', [1, 4, 5], nodes, [op]);
  }
});

test('a float16 scale or shift stays if a channel would lose range or precision', async () => {
  for (const scales of [
    [1e-5, 1],
    [1, 8000],
  ])
    await assertTypedRewrite('float16', [3, 4], makeScaledProduct('float16', scales), ['MatMul', 'Mul']);
  const rounding = [
    makeTypedWeights('w', [4, 2], 'float16'),
    makeScalar('c', 1536, 'float16'),
    makeNode('p', 'MatMul', ['input', 'w']),
    makeNode('a', 'Add', ['p', 'c']),
    makeNode('y', 'Sub', ['a', 'c']),
  ];
  await assertTypedRewrite('float16', [3, 4], rounding, ['Add', 'MatMul', 'Sub']);
});

test('a QuantizeLinear cancels a DequantizeLinear only if it restores every integer', async () => {
  const makeRequantisation = (scale, secondScale, secondZeroPoint, middle = makeNode('m', 'Identity', ['d'])) =>
    makeChain(
      [3, 4],
      [
        makeScalar('first', 0.02),
        makeScalar('s', scale),
        makeScalar('z', 3, 'int8'),
        makeScalar('s2', secondScale),
        makeScalar('z2', secondZeroPoint, 'int8'),
        makeNode('q', 'QuantizeLinear', ['x', 'first', 'z']),
        makeNode('d', 'DequantizeLinear', ['q', 's', 'z']),
        middle,
        makeNode('y', 'QuantizeLinear', ['m', 's2', 'z2']),
      ],
    );
  const unchanged = 'DequantizeLinear QuantizeLinear QuantizeLinear';
  for (const [source, expectedOperators] of [
    [makeRequantisation(0.1, 0.1, 3), 'QuantizeLinear'],
    [makeRequantisation(0.1, 0.1, 3, makeNode('m', 'Flatten', ['d'], { axis: 0 })), 'Flatten QuantizeLinear'],
    [makeRequantisation(0.1, 0.1, 3, makeNode('m', 'Tanh', ['d'])), `${unchanged} Tanh`],
    [makeRequantisation(0.1, 0.2, 3), unchanged],
    [makeRequantisation(0.1, 0.1, 4), unchanged],
    [makeRequantisation(1e37, 1e37, 3), unchanged],
  ])
    await assertRewrite(server, 'simplify', source, expectedOperators);
});

test('a constant is quantised per tensor, axis or block, and stays quantised', async () => {
  for (const [dtype, scaleShape, attrs] of [
    ['uint8', [], {}],
    ['int8', [6], { axis: 0 }],
    ['int16', [5], { axis: -1 }],
    ['uint8', [2, 5], { axis: 0, block_size: 4 }],
  ]) {
    const zeroPoints = Array.from({ length: countElements(scaleShape) }, (_, i) => 100 + i);
    const nodes = [
      makeWeights('w', [6, 5]),
      makeWeights('s', scaleShape, 0.004, 0.02),
      makeConstant('z', zeroPoints, scaleShape, dtype),
      makeNode('q', 'QuantizeLinear', ['w', 's', 'z'], attrs),
      makeNode('d', 'DequantizeLinear', ['q', 's', 'z'], attrs),
      makeNode('y', 'Mul', ['x', 'd']),
    ];
    await assertRewrite(server, 'simplify', makeChain([6, 5], nodes), 'DequantizeLinear Mul');
  }
  for (const int4Dtype of [21, 22]) {
    const nodes = [
      makeWeights('w', [4, 6]),
      makeScalar('s', 0.1),
      makeNode('q', 'QuantizeLinear', ['w', 's'], { output_dtype: int4Dtype }),
      makeNode('d', 'DequantizeLinear', ['q', 's']),
      makeNode('y', 'Mul', ['x', 'd']),
    ];
    await assertRewrite(server, 'simplify', makeChain([4, 6], nodes), 'DequantizeLinear Mul');
  }
});

test('max_constant_bytes limits the growth of all folded constants together', async () => {
  const makeTable = (name, start) => [
    makeScalar(`${name}.start`, start),
    makeScalar(`${name}.end`, start + 1000),
    makeNode(name, 'Range', [`${name}.start`, `${name}.end`, 'one']),
  ];
  const source = makeChain(
    [1000],
    [makeScalar('one', 1), ...makeTable('a', 2), ...makeTable('b', 3), makeNode('y', 'Sum', ['x', 'a', 'b'])],
  );
  await assertRewrite(server, 'simplify', source, 'Range Range Sum');
  for (const name of ['simplify', 'fold-constants'])
    await assertRewrite(server, { name, params: { max_constant_bytes: 9000 } }, source, 'Sum');
  const name = await server.submitGraph(source);
  await server.runPasses(name, simplifyWith({ max_constant_bytes: 5000 }));
  assert.equal(await server.listOperators(name), 'Range Sum');
});

test('equal constants of different branches are stored once, unless a branch returns them', async () => {
  const weights = new Random(1).nextFloats(1024);
  const makeBranch = (name, op, values = weights) =>
    makeGraph([], [makeConstant(`${name}.w`, values, [1024]), makeNode(name, op, ['x', `${name}.w`])], [name]);
  const nestedBranch = makeGraph(
    [],
    [makeIfNode('inner', 'other', makeBranch('b', 'Sub'), makeBranch('c', 'Mul'))],
    ['inner'],
  );
  for (const [elseBranch, expectedOperators, expectedCopyCount] of [
    [nestedBranch, 'Add If If Mul Sub', 1],
    [makeBranch('b', 'Sub', weights.with(-1, 5)), 'Add If Sub', 2],
    [makeGraph([], [makeConstant('b', weights, [1024])], ['b']), 'Add If', 2],
  ]) {
    const inputs = [makeTensor('x', [1024]), makeTensor('flag', [], 'bool'), makeTensor('other', [], 'bool')];
    const source = makeGraph(inputs, [makeIfNode('y', 'flag', makeBranch('a', 'Add'), elseBranch)], ['y']);
    const { name } = await assertRewrite(server, 'simplify', source, expectedOperators);
    assert.equal(Math.floor((await server.exportGraph(name)).length / 4096), expectedCopyCount);
  }
});

test('an optional with known contents is resolved, and an unknown one is not', async () => {
  const optional = makeNode('o', 'Optional', ['x']);
  const makeBranch = (name, op, input) => makeGraph([], [makeNode(name, op, [input])], [name]);
  const choice = makeIfNode('y', 'has', makeBranch('a', 'OptionalGetElement', 'o'), makeBranch('b', 'Neg', 'x'));
  await assertRewrite(
    server,
    'simplify',
    makeChain([2], [optional, makeNode('has', 'OptionalHasElement', ['o']), choice], 18),
    'Identity',
  );
  await assertRewrite(
    server,
    'simplify',
    makeChain([2], [makeNode('e', 'OptionalGetElement', ['x']), makeNode('y', 'Relu', ['e'])], 18),
    'Relu',
  );
  const kept = makeChain([2], [optional, makeNode('y', 'OptionalGetElement', ['o'])], 18);
  await assertRewrite(server, simplifyWith({ keep: ['o'] }), kept, 'Optional OptionalGetElement');
});

// A loop that adds its counter to the carried value, and also returns each sum.
function makeCountingLoop(
  tripCount,
  { condition = [makeNode('next', 'Identity', ['go'])], step = makeNode('step', 'Cast', ['i'], { to: 1 }) } = {},
) {
  const body = makeGraph(
    [makeTensor('i', [], 'int64'), makeTensor('go', [], 'bool'), makeTensor('v', [2])],
    [step, makeNode('sum', 'Add', ['v', 'step']), makeNode('product', 'Mul', ['sum', 'x']), ...condition],
    [makeTensor('next', [], 'bool'), makeTensor('sum', [2]), makeTensor('product', [2])],
  );
  const loop = makeNode('y', 'Loop', ['n', '', 'x'], {}, { graphs: { body }, outputs: ['y', 'all'] });
  return makeGraph([makeTensor('x', [2])], [makeScalar('n', tripCount, 'int64'), loop], ['y', 'all']);
}

test('unroll replaces a Loop only on request, up to its limit, and if the trip count is certain', async () => {
  const pass = simplifyWith({ unroll: 2 });
  await assertRewrite(server, pass, makeCountingLoop(2), 'Add Add Concat Mul Mul Unsqueeze Unsqueeze');
  await assertRewrite(server, 'simplify', makeCountingLoop(2), 'Add Cast Identity Loop Mul');
  await assertRewrite(server, pass, makeCountingLoop(3), 'Add Cast Identity Loop Mul');
  await assertRewrite(
    server,
    pass,
    makeCountingLoop(2, { condition: [makeNode('next', 'Not', ['go'])] }),
    'Add Cast Loop Mul Not',
  );
  const step = makeNode('step', 'RandomUniformLike', ['v']);
  const { report } = await assertRewrite(
    server,
    pass,
    makeCountingLoop(2, { step }),
    'Add Identity Loop Mul RandomUniformLike',
    { runs: false },
  );
  assert.match(JSON.stringify(report.notes), /not unrolled: its body has a random/);
});

test('unroll follows the axes and directions of a Scan', async () => {
  const body = makeGraph(
    [makeTensor('state', [3]), makeTensor('row', [3])],
    [makeNode('next', 'Sub', ['row', 'state']), makeNode('curve', 'Tanh', ['next'])],
    [makeTensor('next', [3]), makeTensor('curve', [3])],
  );
  for (const [inputDirection, outputDirection] of [
    [1, 0],
    [0, 1],
  ]) {
    const attrs = {
      num_scan_inputs: 1,
      scan_input_axes: [-1],
      scan_input_directions: [inputDirection],
      scan_output_axes: [-1],
      scan_output_directions: [outputDirection],
    };
    const scan = makeNode('y', 'Scan', ['start', 'x'], attrs, { graphs: { body }, outputs: ['y', 'all'] });
    const source = makeGraph([makeTensor('x', [3, 2]), makeTensor('start', [3])], [scan], ['y', 'all']);
    await assertRewrite(
      server,
      simplifyWith({ unroll: 2 }),
      source,
      'Concat Gather Gather Sub Sub Tanh Tanh Unsqueeze Unsqueeze',
    );
  }
});

test('random nested loops keep their outputs when they are unrolled', async () => {
  let unrolledCount = 0;
  for (const seed of listSeeds(20)) {
    const source = createControlFlowGraph(seed, { asOnnx: true, size: 8 });
    source.inputs = source.inputs.filter(({ name }) => name !== 'turns');
    source.nodes.unshift(makeScalar('turns', 1 + (seed % 3), 'int64'));
    const name = await server.submitGraph(source);
    const report = await server.runPasses(name, simplifyWith({ unroll: 3 }));
    unrolledCount += report.passes[0].stats.rules.unroll ?? 0;
    await assertSameBehaviour(server, name, [createFeed(source, {}, seed)]).catch((error) =>
      assert.fail(`seed ${seed}: ${error.message}`),
    );
  }
  assert.ok(unrolledCount > 10, `only ${unrolledCount} loops were unrolled`);
});
