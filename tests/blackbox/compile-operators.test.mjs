// The semantics of compiled operators on NaN, infinities, the limits of integers, and float16.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import {
  compiledSkipReason,
  compileGraph,
  createTensor,
  getOutputs,
  runCompiledTasks,
  WARNING_FLAGS,
} from '../support/compiled.mjs';
import { makeGraph, makeScalar, makeTensor } from '../support/graphs.mjs';
import { KernelBuilder } from '../support/kernels.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const options = { skip: compiledSkipReason };

// Returns a kernel with an output for each of `cases`, on the vectors `inputs`. A case is the operator, a reference
// function whose parameter count gives its number of inputs, and optionally `attrs`, scalar `constants` as further
// inputs, the result's `dtype`, and `via`, a dtype from which the result is cast to float32.
function makeVectorKernel(name, inputs, cases) {
  const extents = inputs[0].shape;
  const kernel = new KernelBuilder(name, extents);
  const loads = inputs.map((input) => kernel.addLoad(input.name, extents));
  for (const [i, input] of inputs.entries()) kernel.inputs[i].dtype = input.dtype;
  for (const [op, reference, { attrs, dtype = inputs[0].dtype, via, constants = [] } = {}] of cases) {
    const isReduce = op === 'Reduce';
    const addConstant = (value) => {
      kernel.nodes.push(makeScalar(`constant${kernel.nodes.length}`, value));
      return kernel.nodes.at(-1).name;
    };
    const operands = [
      ...loads.slice(0, reference.length),
      ...constants.map((value) => (value === null ? '' : addConstant(value))),
    ];
    const result = kernel.addOp(op, operands, { attrs, extents: isReduce ? [1] : extents });
    kernel.addStore(via ? kernel.addOp('Cast', [result], { attrs: { to: 1 } }) : result);
    kernel.nodes.at(-1).outputs[0].dtype = dtype;
  }
  return kernel.buildNode();
}

// Each group has a `dtype`, `cases`, and `columns`, which are the values of its inputs.
async function assertReferenceValues(groups, flags = '') {
  const feed = {};
  const inputs = groups.map(({ dtype, columns }, group) =>
    columns.map((column, i) => {
      feed[`x${group}_${i}`] = createTensor(dtype, column);
      return makeTensor(`x${group}_${i}`, [column.length], dtype);
    }),
  );
  const nodes = groups.map(({ cases }, group) => makeVectorKernel(`y${group}`, inputs[group], cases));
  const outputNames = nodes.flatMap((node) => node.outputs);
  const name = await server.submitGraph(makeGraph(inputs.flat(), nodes, outputNames, { opset: 22 }));
  const { model, library } = compileGraph(server, name, `${flags} ${WARNING_FLAGS}`);
  const outputs = getOutputs(runCompiledTasks([{ model, library, feeds: [feed] }])[0][0]);
  for (const [group, { dtype, cases }] of groups.entries()) {
    const columns = inputs[group].map((input) => [...feed[input.name].data]);
    for (const [i, [op, reference, { tolerance = 0 } = {}]] of cases.entries()) {
      const { type, data } = outputs[nodes[group].outputs[i]];
      for (const [index, actual] of data.entries()) {
        const operands = op === 'Reduce' ? columns : columns.map((column) => column[index]);
        const [expected] = createTensor(type, [reference(...operands.slice(0, reference.length))]).data;
        const isClose = tolerance && Math.abs(actual - expected) <= tolerance * Math.max(Math.abs(expected), 1e-2);
        if (actual !== expected && !Object.is(actual, expected) && !(isClose && Number.isFinite(expected)))
          assert.fail(`${op} of ${dtype} ${String(operands).slice(0, 80)} is ${actual}; expected ${expected}`);
      }
    }
  }
}

const listPairs = (left, right = left) => [
  left.flatMap((value) => right.map(() => value)),
  left.flatMap(() => right),
  left.flatMap(() => right.toReversed()),
];

const SPECIAL_FLOATS = [NaN, Infinity, -Infinity, 0, -0, 1, -1, 0.5, -2.5, 3.5, 1e-3, -20, 95, -95, -110, 3e38];
// The Maclaurin series of erf times exp(x²) has only positive terms.
function computeErf(x) {
  if (!(Math.abs(x) < 6)) return Math.sign(x);
  let [term, sum] = [x, x];
  for (let n = 1; n < 200; n++) sum += term *= (2 * x * x) / (2 * n + 1);
  return (2 / Math.sqrt(Math.PI)) * Math.exp(-x * x) * sum;
}
const computeSoftplus = (x) => Math.max(x, 0) + Math.log1p(Math.exp(-Math.abs(x)));
const clampToUnit = (x) => Math.min(Math.max(x, 0), 1);
const roundToEven = (x) => (Math.abs(x % 1) === 0.5 ? 2 * Math.round(x / 2) : Math.round(x));
const PREDICATE = { dtype: 'bool' };

function listFloatCases(tolerance) {
  const approximate = (attrs) => ({ attrs, tolerance });
  const mathFunctions = 'Acos Acosh Asin Asinh Atan Atanh Cos Cosh Exp Log Sin Sinh Sqrt Tan Tanh'.split(' ');
  const computeTanhGelu = (x) => 0.5 * x * (1 + Math.tanh(Math.sqrt(2 / Math.PI) * (x + 0.044715 * x ** 3)));
  return [
    ...mathFunctions.map((op) => [op, Math[op.toLowerCase()], approximate()]),
    ...['Abs', 'Ceil', 'Floor', 'Sign', 'Max', 'Min'].map((op) => [op, Math[op.toLowerCase()]]),
    ['Max', (a, b, c) => Math.max(a, b, c)],
    ['Mean', (a, b) => a / 2 + b / 2 + (a === b && a > 1e38 && tolerance > 1e-9 ? Infinity : 0), approximate()],
    ['Div', (a, b) => a / b],
    ['Mod', (a, b) => a % b, { attrs: { fmod: 1 } }],
    ['Pow', (a, b) => (a === 1 || (a === -1 && Math.abs(b) === Infinity) ? 1 : a ** b), approximate()],
    ['PRelu', (x, slope) => (x < 0 ? x * slope : x)],
    ['Clip', (x) => Math.min(Math.max(x, -1), 2), { constants: [-1, 2] }],
    ['Clip', (x) => Math.min(x, 2), { constants: [null, 2] }],
    ['Round', roundToEven],
    ['Relu', (x) => Math.max(x, 0)],
    ['Erf', computeErf, approximate()],
    ['Gelu', (x) => 0.5 * x * (1 + computeErf(x / Math.SQRT2)), approximate()],
    ['Gelu', computeTanhGelu, approximate({ approximate: 'tanh' })],
    ['Sigmoid', (x) => 1 / (1 + Math.exp(-x)), approximate()],
    ['Softplus', computeSoftplus, approximate()],
    ['Mish', (x) => x * Math.tanh(computeSoftplus(x)), approximate()],
    ['Softsign', (x) => x / (1 + Math.abs(x)), approximate()],
    ['Elu', (x) => (x < 0 ? Math.expm1(x) : x), approximate()],
    ['Celu', (x) => (x > 0 ? x : 2 * Math.expm1(x / 2)), approximate({ alpha: { type: 'float', value: 2 } })],
    ['Selu', (x) => 1.5 * (x > 0 ? x : 0.5 * Math.expm1(x)), approximate({ alpha: 0.5, gamma: 1.5 })],
    ['LeakyRelu', (x) => (x < 0 ? -0.25 * x : x), { attrs: { alpha: -0.25 } }],
    ['ThresholdedRelu', (x) => (x > 1 ? x : 0)],
    ['Shrink', (x) => (x < -0.5 ? x + 0.25 : x > 0.5 ? x - 0.25 : 0), { attrs: { bias: 0.25 } }],
    ['HardSigmoid', (x) => clampToUnit(Math.fround(0.2) * x + 0.5), approximate()],
    ['HardSwish', (x) => x * clampToUnit(x / 6 + 0.5), approximate()],
    ['IsNaN', Number.isNaN, PREDICATE],
    ['IsInf', (x) => x === Infinity, { ...PREDICATE, attrs: { detect_negative: 0 } }],
    ['Equal', (a, b) => a === b, PREDICATE],
    ['LessOrEqual', (a, b) => a <= b, PREDICATE],
    ['Cast', (x) => x !== 0, { ...PREDICATE, attrs: { to: 9 } }],
    ['Cast', (x) => (Math.abs(x) < 2 ** 31 ? x : -(2 ** 31)), { dtype: 'int32', attrs: { to: 6 } }],
  ];
}

test('float operators propagate NaN and infinities', options, () => {
  const columns = listPairs(SPECIAL_FLOATS);
  const float64Cases = listFloatCases(1e-12).filter(([op]) => /^(Exp|Tanh|Erf|Gelu|Pow|Max|Sigmoid)$/.test(op));
  return assertReferenceValues([
    { dtype: 'float32', columns, cases: listFloatCases(1e-5) },
    { dtype: 'float64', columns, cases: float64Cases },
  ]);
});

function createIntegerGroup(dtype) {
  const [width, isSigned] = [BigInt(dtype.match(/\d+/)[0]), dtype.startsWith('int')];
  const limit = 1n << (width - 1n);
  const values = [0n, 1n, -1n, 2n, 7n, -7n, width, limit, limit - 1n];
  const onBigInts = (compute) => {
    const reference = (...operands) => {
      const result = compute(...operands.map(BigInt));
      return width < 64n ? Number(BigInt.asUintN(Number(width), result)) : result;
    };
    return Object.defineProperty(reference, 'length', { value: compute.length });
  };
  const cases = [
    ['Add', (a, b) => a + b],
    ['Mul', (a, b) => a * b],
    ['Div', (a, b) => a / b],
    ['Mod', (a, b) => ((a % b) + b) % b],
    ['Mod', (a, b) => a % b, { attrs: { fmod: 1 } }],
    ['Abs', (a) => (a < 0n ? -a : a)],
    ['Sign', (a) => BigInt((a > 0n) - (a < 0n))],
    ['Min', (a, b) => (b - a > 0n ? a : b)],
    ['BitwiseNot', (a) => ~a],
    isSigned ? ['Neg', (a) => -a] : ['BitShift', (a, b) => (b < width ? a << b : 0n), { attrs: { direction: 'LEFT' } }],
  ];
  const toElements = (column) => column.map((value) => (width < 64n ? Number(value) : value));
  return {
    dtype,
    columns: listPairs(values, values.slice(1)).slice(0, 2).map(toElements),
    cases: cases.map(([op, compute, rest]) => [op, onBigInts(compute), rest]),
  };
}

test('integer operators wrap around without undefined behaviour', options, () => {
  const groups = ['int8', 'uint16', 'int32', 'int64', 'uint64'].map(createIntegerGroup);
  const powers = {
    dtype: 'int64',
    columns: [
      [3, -1, -1, 2, 0],
      [39, -3, -2, -1, 0],
    ],
    cases: [['Pow', (a, b) => (b < 0n ? (a === -1n ? a ** -b : 0n) : a ** b)]],
  };
  return assertReferenceValues([...groups, powers], '-O0 -fsanitize=undefined -fsanitize-trap=all');
});

test('float16 converts exactly and accumulates in float32, and row reductions are accurate', options, () => {
  const allHalves = [...new Float16Array(Uint16Array.from({ length: 65536 }, (_, i) => i).buffer)];
  // Each value halfway between two of float16, with its neighbours.
  const midpoints = allHalves.slice(0, 0x7c00).map((value, i) => (value + Math.min(allHalves[i + 1], 65536)) / 2);
  const floats = [...SPECIAL_FLOATS, ...midpoints.flatMap((x) => [x, -x * (1 + 2 ** -23), x * (1 - 2 ** -23)])];
  const sumValues = (values) => values.reduce((sum, value) => sum + value);
  const makeReduce = (reduction, reference, tolerance) => [
    'Reduce',
    reference,
    { attrs: { reduction, axes: [0] }, tolerance },
  ];
  const maximum = makeReduce('max', (values) => Math.max(...values));
  const bfloat16Values = new Map([
    [1 + 2 ** -8, 1],
    [1 + 3 * 2 ** -8, 1 + 2 ** -6],
    [Math.fround(3.4e38), Infinity],
    [NaN, NaN],
  ]);
  return assertReferenceValues([
    { dtype: 'float16', columns: [allHalves], cases: [['Cast', (x) => x, { attrs: { to: 1 }, dtype: 'float32' }]] },
    { dtype: 'float32', columns: [floats], cases: [['Cast', Math.f16round, { attrs: { to: 10 }, via: 'float16' }]] },
    {
      dtype: 'float32',
      columns: [[...bfloat16Values.keys()]],
      cases: [['Cast', (x) => bfloat16Values.get(x), { attrs: { to: 16 }, via: 'bfloat16' }]],
    },
    { dtype: 'float32', columns: [floats], cases: [['Cast', Math.f16round, { attrs: { to: 10 }, dtype: 'float16' }]] },
    { dtype: 'float16', columns: [allHalves], cases: [['Neg', (x) => -x]] },
    { dtype: 'float16', columns: [Array(5000).fill(1)], cases: [makeReduce('sum', sumValues)] },
    { dtype: 'float32', columns: [Array(300_001).fill(0.1)], cases: [makeReduce('sum', sumValues, 2e-6)] },
    ...[0, 9, 20].map((index) => ({
      dtype: 'float32',
      columns: [[...Array(21).keys()].with(index, NaN)],
      cases: [maximum],
    })),
  ]);
});
