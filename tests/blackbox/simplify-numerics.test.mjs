// Rewrites that are valid for real numbers, but would lose range or precision in floating point.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { makeConstant, makeGraph, makeNode, makeScalar, makeTensor } from '../support/graphs.mjs';
import { assertSameOutputs, ort, runModel } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const FLOAT32_MAX = 3.4028234663852886e38;
const ROUNDING_SHIFT = 1.5 * 2 ** 23;

// Each step is an operator, its other operands as numbers or constants, and its attributes.
function createChain(...steps) {
  return steps.flatMap(([op, operands = [], attrs], index) => {
    const constants = operands.map((value, port) => {
      const name = `c${index}.${port}`;
      return typeof value === 'number' ? makeScalar(name, value) : makeConstant(name, value.values, value.shape);
    });
    const inputs = [index ? `n${index - 1}` : 'x', ...constants.map(({ name }) => name)];
    return [...constants, makeNode(`n${index}`, op, inputs, attrs)];
  });
}

const makeVector = (...values) => ({ values, shape: [values.length] });
const makeDiagonalMatrix = (value) => ({ values: [value, 0, 0, value], shape: [2, 2] });
const makePointwiseFilter = (value) => ({ values: [value], shape: [1, 1, 1] });
const makeClipAttributes = (min, max) => ({ min: { type: 'float', value: min }, max: { type: 'float', value: max } });

// Simplifies `nodes`, and checks the remaining operators and the output for the input `values`.
async function assertSimplifiedNodes(
  nodes,
  values,
  expectedOperators,
  { shape = [1, values.length], opset = 18 } = {},
) {
  const name = await server.submitGraph(makeGraph([makeTensor('x', shape)], nodes, [nodes.at(-1).name], { opset }));
  const feed = { x: new ort.Tensor('float32', values, shape) };
  const [expected] = await runModel(await server.exportGraph(name), feed);
  await server.runPasses(name, 'simplify');
  const [actual] = await runModel(await server.exportGraph(name), feed);
  assertSameOutputs(actual, expected, 1e-6);
  assert.equal(await server.listOperators(name), expectedOperators);
}

test('two scalings merge only if the first cannot overflow or underflow alone', async () => {
  for (const [inner, outer, values, expectedOperators] of [
    [3, 0.125, [-FLOAT32_MAX, 1], 'Mul Mul'],
    [4, 0.25, [FLOAT32_MAX, 1], 'Mul Mul'],
    [1e-5, 65536, [1e-38, 1], 'Mul Mul'],
    [1.4, 1024, [1e-45, 1], 'Mul Mul'],
    [4, 3, [FLOAT32_MAX, 1], 'Mul'],
    [0.3, 0.125, [-FLOAT32_MAX, 1], 'Mul'],
    [3, -1, [FLOAT32_MAX, 1], 'Mul'],
  ])
    await assertSimplifiedNodes(createChain(['Mul', [inner]], ['Mul', [outer]]), values, expectedOperators);
});

test('a shift that rounds to integers is neither cancelled nor merged with another', async () => {
  const [product, shiftUp, shiftDown] = [
    ['MatMul', [makeDiagonalMatrix(1)]],
    ['Add', [ROUNDING_SHIFT]],
    ['Sub', [ROUNDING_SHIFT]],
  ];
  const values = [1.4, 2.3];
  await assertSimplifiedNodes(createChain(product, shiftUp, shiftDown), values, 'Add MatMul Sub');
  await assertSimplifiedNodes(createChain(product, ['Add', [0.3]], shiftUp, shiftDown), values, 'Add Gemm Sub');
  await assertSimplifiedNodes(
    createChain(['Gemm', [makeDiagonalMatrix(1), ROUNDING_SHIFT]], shiftDown),
    values,
    'Gemm Sub',
  );
  const norm = [
    'BatchNormalization',
    [makeVector(1), makeVector(0), makeVector(ROUNDING_SHIFT), makeVector(1)],
    { epsilon: 1e-30 },
  ];
  const conv = ['Conv', [makePointwiseFilter(1), makeVector(ROUNDING_SHIFT)]];
  await assertSimplifiedNodes(createChain(conv, norm), values, 'BatchNormalization Conv', { shape: [1, 1, 2] });
});

test('shifts cancel only if they are small relative to the weights', async () => {
  const createShifts = (weight) => createChain(['MatMul', [makeDiagonalMatrix(weight)]], ['Add', [2]], ['Sub', [2]]);
  await assertSimplifiedNodes(createShifts(1), [1.5, 2.25], 'Gemm');
  await assertSimplifiedNodes(createShifts(1e-7), [1.5, 2.25], 'Gemm Sub');
});

test('a scale is not folded into weights if either could overflow or underflow', async () => {
  const scaleTwice = createChain(['MatMul', [makeDiagonalMatrix(1)]], ['Mul', [1e30]], ['Mul', [1e-30]]);
  await assertSimplifiedNodes(scaleTwice, [1e10, 1], 'MatMul Mul Mul');
  await assertSimplifiedNodes(
    createChain(['MatMul', [makeDiagonalMatrix(1e-30)]], ['Mul', [1e-20]]),
    [1e38, 1],
    'MatMul Mul',
  );
  const scaleInput = createChain(['Mul', [3]], ['Conv', [makePointwiseFilter(0.125)]]);
  await assertSimplifiedNodes(scaleInput, [-FLOAT32_MAX, 1], 'Conv Mul', { shape: [1, 1, 2] });
});

test('an activation is not fused from factors that overflow before they cancel', () =>
  assertSimplifiedNodes(
    createChain(['Add', [3]], ['Clip', [0, 6]], ['Mul', [1e38]], ['Div', [1e38]], ['Div', [6]]),
    [3, -3],
    'Add Clip Div Div Mul',
  ));

test('Relu is merged into a Clip only if the bounds stay ordered', async () => {
  const values = [-1.5, 0.5, NaN, -Infinity];
  const createClip = (min, max) => createChain(['Relu'], ['Clip', [], makeClipAttributes(min, max)]);
  await assertSimplifiedNodes(createClip(-2, -1), values, 'Clip Relu', { opset: 10 });
  await assertSimplifiedNodes(createClip(-2, 1), values, 'Clip', { opset: 10 });
  await assertSimplifiedNodes(createChain(['Relu'], ['Clip', [-2, -1]]), values, 'Clip Relu');
});

function createLayerNorm({ square = makeNode('square', 'Pow', ['centred', 'two']), affine }) {
  const createMean = (name, input) => makeNode(name, 'ReduceMean', [input], { axes: [-1] });
  return [
    makeScalar('two', 2),
    makeScalar('epsilon', 1e-12),
    makeConstant('ones', Array(8).fill(1), [8]),
    makeConstant('zeros', Array(8).fill(0), [8]),
    makeConstant('gain', Array(8).fill(2), [8]),
    createMean('mean', 'x'),
    makeNode('centred', 'Sub', ['x', 'mean']),
    square,
    createMean('variance', 'square'),
    makeNode('sum', 'Add', ['variance', 'epsilon']),
    makeNode('deviation', 'Sqrt', ['sum']),
    makeNode('quotient', 'Div', ['centred', 'deviation']),
    ...affine,
  ];
}

test('a normalisation that ONNX Runtime would not fuse stays accurate on a constant row', async () => {
  const scaled = makeNode('scaled', 'Mul', ['quotient', 'gain']);
  const shifted = makeNode('y', 'Add', ['scaled', 'gain']);
  for (const [variant, expectedOperators] of [
    [{ affine: [] }, 'Add Div Pow ReduceMean ReduceMean Sqrt Sub'],
    [{ affine: [scaled] }, 'Add Div Mul Pow ReduceMean ReduceMean Sqrt Sub'],
    [
      { square: makeNode('square', 'Mul', ['centred', 'centred']), affine: [scaled, shifted] },
      'Add Add Div Mul Mul ReduceMean ReduceMean Sqrt Sub',
    ],
  ])
    await assertSimplifiedNodes(createLayerNorm(variant), Array(8).fill(5.7), expectedOperators, { opset: 17 });
});

test('a scale of ones and a bias of zeros, after an Identity, still fuse into a LayerNormalization', () => {
  const affine = [
    makeNode('shared', 'Identity', ['ones']),
    makeNode('scaled', 'Mul', ['quotient', 'shared']),
    makeNode('y', 'Add', ['scaled', 'zeros']),
  ];
  return assertSimplifiedNodes(createLayerNorm({ affine }), [1, -2, 3, -4, 5, -6, 7, -8], 'LayerNormalization', {
    opset: 17,
  });
});

test('folding matches the runtime where only one of their intermediate results overflows', async () => {
  const makeInputAddNodes = (input) => [
    makeNode('widened', 'Cast', [input], { to: 1 }),
    makeNode('y', 'Add', ['x', 'widened']),
  ];
  const halfChain = [
    makeConstant('a', [300], [1], 'float16'),
    makeNode('square', 'Mul', ['a', 'a']),
    makeNode('quotient', 'Div', ['square', 'a']),
  ];
  await assertSimplifiedNodes([...halfChain, ...makeInputAddNodes('quotient')], [1, 2], 'Add Cast Div Mul');
  const norm = [makeConstant('a', [1e25, 1], [2]), makeNode('norm', 'ReduceL2', ['a'])];
  await assertSimplifiedNodes([...norm, ...makeInputAddNodes('norm')], [1, 2], 'Add ReduceL2');
});
