// The library of decompositions, through `legalize`: each is compared with the original operator in ONNX Runtime.
import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import {
  countElements,
  makeConstant,
  makeGraph,
  makeInt64Vector,
  makeNode,
  makeScalar,
  makeTensor,
  Random,
} from '../support/graphs.mjs';
import { decodeModel, getTensorPayload, listTestCases, TensorProto } from '../support/onnx.mjs';
import { assertSameOutputs, createFeed, ort, runModel } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();

// Resolves to the operators and the model that result, or to undefined if the conversion is refused.
async function tryLegalize(source, params) {
  const name = await server.submitGraph(source);
  const response = await server.sendRequest('POST', `/v1/graphs/${name}/passes`, {
    passes: [{ name: 'legalize', params }],
  });
  if (response.status !== 200) {
    assert.match(String(response.bytes), /cannot be converted|only opsets 7 to/);
    return undefined;
  }
  return {
    operators: (await server.listOperators(name)).split(' ').filter(Boolean),
    model: await server.exportGraph(name),
  };
}

// Returns a graph of one node. An operand is a float32 shape, a tensor, a constant, or null if it is omitted.
function makeCase(qualifiedOp, operands, attrs = {}, { outputs = ['y'], opset = 24 } = {}) {
  const values = operands.map(
    (operand, i) => operand && { ...(Array.isArray(operand) ? makeTensor('', operand) : operand), name: `x${i}` },
  );
  const [op, domain] = qualifiedOp.startsWith('ms.') ? [qualifiedOp.slice(3), 'com.microsoft'] : [qualifiedOp];
  const node = makeNode(
    'n',
    op,
    values.map((value) => value?.name ?? ''),
    attrs,
    { domain, outputs },
  );
  const inputs = values.filter((value) => value && !value.op);
  return makeGraph(inputs, [...values.filter((value) => value?.op), node], outputs.filter(Boolean), { opset });
}

const makeInts = (...values) => makeInt64Vector('', values);
const makeInt32s = (values, shape) => makeConstant('', values, shape, 'int32');
const makeBytes = (shape) =>
  makeConstant('', new Random(1).nextFloats(countElements(shape), 0, 256).map(Math.floor), shape, 'uint8');
const makeMask = (shape) => makeTensor('', shape, 'bool');
const matrix = ['n', 6];
const image = ['n', 4, 2, 6];
const heads = ['n', 4, 's', 8];
const kvHeads = ['n', 2, 's', 8];
const past = ['n', 2, 'p', 8];
const hidden = ['n', 's', 16];
const positions = makeTensor('', ['n', 's'], 'int64');
const withCaches = { outputs: ['y', 'k', 'v'] };
const groupedAttrs = { num_heads: 4, kv_num_heads: 2 };
const makeGroupedOperands = (length, cacheSize, totals) => [
  [totals.length, length, 64],
  [totals.length, length, 32],
  [totals.length, length, 32],
  [totals.length, 2, cacheSize, 16],
  [totals.length, 2, cacheSize, 16],
  makeInt32s(
    totals.map((total) => total - 1),
    [totals.length],
  ),
  makeInt32s([Math.max(...totals)], []),
];

const cases = [
  ...'Relu LeakyRelu Elu Selu Celu ThresholdedRelu Shrink HardSigmoid HardSwish Softplus Softsign Mish Swish Sigmoid Tanh Erf Gelu ms.Gelu ms.QuickGelu ms.FastGelu Neg Abs Reciprocal Sqrt Ceil Floor IsNaN IsInf Softmax LogSoftmax LpNormalization'
    .split(' ')
    .map((op) => makeCase(op, [matrix])),
  ...'Add Sub Div Max Min Sum Mean PRelu Less Greater GreaterOrEqual LessOrEqual ms.BiasGelu ms.FastGelu'
    .split(' ')
    .map((op) => makeCase(op, [matrix, [6]])),
  ...['And', 'Or', 'Xor'].map((op) => makeCase(op, [makeMask(matrix), makeMask([6])])),
  ...['Equal', 'LessOrEqual', 'Max'].map((op) =>
    makeCase(op, [makeTensor('', matrix, 'int32'), makeTensor('', [6], 'int32')]),
  ),
  makeCase('BitwiseNot', [makeTensor('', matrix, 'int32')]),
  makeCase('Gelu', [matrix], { approximate: 'tanh' }),
  makeCase('Clip', [matrix, makeScalar('', -1), makeScalar('', 0.5)]),
  makeCase('Clip', [matrix], { min: 0 }, { opset: 9 }),
  ...[0, 1, 2, 3, 7, -1, -2, 0.5, -0.5, 1.5, 0.3].map((exponent) =>
    makeCase('Pow', [matrix, makeScalar('', exponent)]),
  ),
  makeCase('Pow', [makeScalar('', 10), matrix]),
  ...'Mean Sum L1 L2 SumSquare LogSumExp Min Max'
    .split(' ')
    .flatMap((name) => [
      makeCase(`Reduce${name}`, [image, makeInts(-1)], { keepdims: 0 }),
      makeCase(`Reduce${name}`, [[3, 4, 2]], { axes: [0, 2] }, { opset: 11 }),
    ]),
  makeCase('Softmax', [image], { axis: 1 }, { opset: 9 }),
  ...['GlobalAveragePool', 'GlobalMaxPool', 'MeanVarianceNormalization', 'Flatten', 'ArgMin'].map((op) =>
    makeCase(op, [image]),
  ),
  makeCase('LayerNormalization', [image, [2, 6], [2, 6]], { axis: 2 }, { outputs: ['y', 'mean', 'inverse'] }),
  makeCase('RMSNormalization', [image, [6]]),
  makeCase('SimplifiedLayerNormalization', [image, [6]], { epsilon: 0.1, axis: -1 }, { opset: 17 }),
  makeCase(
    'ms.SkipLayerNormalization',
    [hidden, hidden, [16], [16], [16]],
    { epsilon: 0.01 },
    { outputs: ['y', '', '', 'sum'] },
  ),
  makeCase('ms.SkipSimplifiedLayerNormalization', [hidden, hidden, [16], [16]], { epsilon: 0.01 }),
  makeCase('InstanceNormalization', [image, [4], [4]]),
  makeCase('GroupNormalization', [image, [4], [4]], { num_groups: 2 }),
  makeCase('BatchNormalization', [image, [4], [4], [4], makeConstant('', [1, 2, 3, 4], [4])]),
  makeCase('Split', [matrix, makeInts(1, 5)], { axis: -1 }, { outputs: ['y', 'z'] }),
  makeCase('Split', [matrix], { num_outputs: 2 }, { outputs: ['y', 'z'] }),
  makeCase('Split', [matrix], { axis: 1 }, { outputs: ['y', 'z'], opset: 9 }),
  makeCase('Unsqueeze', [matrix, makeInts(0)]),
  makeCase('Squeeze', [['n', 1, 2], makeInts(1)]),
  makeCase('Trilu', [['n', 's', 4], makeScalar('', -1, 'int64')]),
  makeCase('Trilu', [makeMask(['n', 's'])], { upper: 0 }),
  makeCase('TensorScatter', [[2, 2, 6, 3], [2, 2, 2, 3], makeInts(1, 4)]),
  makeCase('TensorScatter', [[2, 6, 3], [2, 1, 3], makeInts(0, 5)], { axis: 1 }),
  makeCase('TensorScatter', [[2, 6, 3], [2, 3, 3], makeInts(5, 8)], { axis: 1, mode: 'circular' }),
  ...['DCR', 'CRD'].map((mode) => makeCase('DepthToSpace', [['n', 8, 2, 3]], { blocksize: 2, mode })),
  makeCase('SpaceToDepth', [image], { blocksize: 2 }),
  makeCase('Tile', [matrix, makeInts(2, 3)]),
  makeCase('Expand', [['n', 1], makeInts(2, 1, 3)]),
  makeCase('Gather', [matrix, makeScalar('', -1, 'int64')], { axis: 1 }),
  makeCase('Gather', [matrix, makeInts(0, 0, -2)], { axis: 1 }),
  makeCase('Slice', [matrix, makeInts(-1), makeInts(0), makeInts(1), makeInts(-2)]),
  makeCase('Pad', [matrix, makeInts(1, 0, 2, 3), makeScalar('', 7)]),
  makeCase('GatherND', [[3, 4, 2], makeConstant('', [0, 1, -1, -2, 2, 3, -3, 0], [2, 2, 2], 'int64')]),
  makeCase('GatherND', [[4, 5], makeTensor('', ['n', 2], 'int64')]),
  makeCase(
    'ms.EmbedLayerNormalization',
    [
      makeTensor('', [2, 3], 'int32'),
      makeInt32s([0, 0, 1, 0, 1, 1], [2, 3]),
      [9, 4],
      [5, 4],
      [2, 4],
      [4],
      [4],
      makeInt32s([1, 1, 0, 1, 0, 0], [2, 3]),
    ],
    { epsilon: 0.01 },
    { outputs: ['y', 'lengths', 'sum'] },
  ),
  makeCase('ms.DequantizeLinear', [makeBytes([2, 3]), [3], makeBytes([3])], { axis: 1 }),
  makeCase('ms.QuantizeLinear', [matrix, makeScalar('', 0.02), makeScalar('', 128, 'uint8')]),
  makeCase('ms.MatMulNBits', [['n', 40], makeBytes([3, 3, 8]), [9], makeBytes([6]), null, [3]], {
    K: 40,
    N: 3,
    bits: 4,
    block_size: 16,
  }),
  makeCase('ms.MatMulNBits', [['n', 32], makeBytes([2, 2, 8]), [4]], { K: 32, N: 2, bits: 4, block_size: 16 }),
  makeCase('ms.MatMulNBits', [['n', 32], makeBytes([2, 1, 32]), [2]], { K: 32, N: 2, bits: 8, block_size: 32 }),
  makeCase('Gemm', [[6, 'n'], [5, 6], [5]], { transA: 1, transB: 1, alpha: 0.5, beta: 2 }),
  makeCase('MatMul', [hidden, [16, 3]]),
  makeCase(
    'ms.FusedMatMul',
    [
      [2, 3, 5, 4],
      [2, 3, 6, 5],
    ],
    { transA: 1, transB: 1, alpha: 0.25 },
  ),
  makeCase(
    'ms.FusedMatMul',
    [
      [5, 2, 3, 4],
      [5, 2, 3, 6],
    ],
    { transA: 1, transBatchA: 1, transBatchB: 1 },
  ),
  makeCase('ms.FusedGemm', [matrix, [5, 6], [5]], { transB: 1, activation: 'LeakyRelu', activation_alpha: 0.3 }),
  makeCase('ms.FusedConv', [image, [3, 4, 1, 1], [3], ['n', 3, 2, 6]], {
    activation: 'Clip',
    activation_params: [-0.5, 1.5],
  }),
  ...Object.entries({
    'bhqd,bhkd->bhqk': [heads, heads],
    'bhwc,hkc->bhwk': [image, [4, 5, 6]],
    '...ij,...jk': [image, [1, 4, 6, 3]],
    'abcd, cde -> eab': [image, [2, 6, 3]],
    'i,j->ji': [['n'], [4]],
    'i,i': [[4], [4]],
    'ijk->ki': [hidden],
    'ij,jk,kl->l': [matrix, [6, 2], [2, 5]],
  }).map(([equation, operands]) => makeCase('Einsum', operands, { equation })),
  makeCase('Attention', [heads, kvHeads, kvHeads], { is_causal: 1 }),
  makeCase('Attention', [heads, kvHeads, kvHeads, makeMask(['s', 's'])], { is_causal: 1, softcap: 1.5, scale: 0.5 }),
  makeCase('Attention', [heads, kvHeads, kvHeads, null, past, past], { is_causal: 1 }, withCaches),
  makeCase(
    'Attention',
    [hidden, ['n', 's', 4], ['n', 's', 6], ['n', 1, 's', 's']],
    { q_num_heads: 4, kv_num_heads: 1, qk_matmul_output_mode: 2 },
    { outputs: ['y', '', '', 'scores'] },
  ),
  makeCase('Attention', [[2, 4, 2, 8], [2, 2, 5, 8], [2, 2, 5, 8], null, null, null, makeInts(3, 5)], { is_causal: 1 }),
  makeCase('RotaryEmbedding', [heads, [5, 4], [5, 4], positions]),
  makeCase('RotaryEmbedding', [hidden, ['n', 's', 2], ['n', 's', 2]], {
    num_heads: 2,
    rotary_embedding_dim: 4,
    interleaved: 1,
  }),
  makeCase('ms.RotaryEmbedding', [hidden, positions, [9, 4], [9, 4]]),
  makeCase('ms.RotaryEmbedding', [heads, makeInts(2), [9, 2], [9, 2]], {
    rotary_embedding_dim: 4,
    num_heads: 4,
    interleaved: 1,
  }),
  makeCase('ms.MultiHeadAttention', [hidden, hidden, hidden, [48], null, ['n', 2, 's', 's']], { num_heads: 2 }),
  makeCase(
    'ms.MultiHeadAttention',
    [hidden, hidden, hidden, null, null, null, past, past],
    { num_heads: 2, unidirectional: 1 },
    withCaches,
  ),
  makeCase('ms.MultiHeadAttention', [[2, 2, 8], [2, 3, 8], [2, 3, 8], null, makeInt32s([1, 1, 0, 1, 0, 0], [2, 3])], {
    num_heads: 2,
  }),
  ...[1, 2].map((length) =>
    makeCase(
      'ms.MultiHeadAttention',
      [
        [1, length, 8],
        [1, 3, 8],
        [1, 3, 8],
      ],
      { num_heads: 2, unidirectional: 1 },
    ),
  ),
  makeCase('ms.Attention', [[2, 3, 8], [8, 24], [24], makeInt32s([2, 3], [2])], { num_heads: 2, unidirectional: 1 }),
  makeCase('ms.GroupQueryAttention', makeGroupedOperands(1, 4, [5, 5]), groupedAttrs, withCaches),
  makeCase('ms.GroupQueryAttention', makeGroupedOperands(1, 4, [3, 5]), groupedAttrs, withCaches),
  makeCase('ms.GroupQueryAttention', makeGroupedOperands(3, 0, [3, 3]), { ...groupedAttrs, softcap: 2.5 }, withCaches),
  makeCase(
    'ms.GroupQueryAttention',
    makeGroupedOperands(2, 8, [5]),
    { ...groupedAttrs, local_window_size: 2 },
    withCaches,
  ),
  makeCase(
    'ms.GroupQueryAttention',
    [[1, 2, 128], null, null, ...makeGroupedOperands(2, 3, [5]).slice(3), [9, 8], [9, 8]],
    { ...groupedAttrs, do_rotary: 1 },
    withCaches,
  ),
];

for (const [index, source] of cases.entries()) {
  const { op, domain, attrs } = source.nodes.at(-1);
  test(`${index}: ${op} ${JSON.stringify(attrs)} is preserved by each route, as more operators become unsupported`, async () => {
    const feed = createFeed(source, { n: 3, s: 4, p: 2 }, index + 1);
    const [expected] = await runModel(await server.exportGraph(await server.submitGraph(source)), feed);
    const random = new Random(index + 1);
    const unsupported = [{ op, domain: domain ?? '' }];
    let result = await tryLegalize(source, { unsupported });
    assert.ok(result, 'the conversion was refused');
    assert.ok(domain || !result.operators.includes(op));
    for (let round = 0; round < 2; round++) {
      assertSameOutputs((await runModel(result.model, feed))[0], expected);
      if (!result.operators.length) return;
      const removed = random.pickItem(result.operators);
      const next = await tryLegalize(source, { unsupported: [...unsupported, removed] });
      if (!next) continue;
      assert.ok(!next.operators.includes(removed));
      unsupported.push(removed);
      result = next;
    }
    assertSameOutputs((await runModel(result.model, feed))[0], expected);
  });
}

test('the statistics of float16 do not overflow, and a fully masked row gives zeros', async () => {
  const normalization = makeGraph(
    [makeTensor('x', [1, 2])],
    [
      makeNode('half', 'Cast', ['x'], { to: 10 }),
      makeConstant('scale', [1, 1], [2], 'float16'),
      makeNode('normalized', 'RMSNormalization', ['half', 'scale']),
      makeNode('y', 'Cast', ['normalized'], { to: 1 }),
    ],
    ['y'],
    { opset: 23 },
  );
  const name = await server.submitGraph(normalization);
  await server.runPasses(name, { name: 'legalize', params: { unsupported: ['RMSNormalization'] } });
  const [{ y }] = await runModel(await server.exportGraph(name), { x: new ort.Tensor('float32', [6e4, -6e4], [1, 2]) });
  assert.deepEqual([...y.data], [1, -1]);
  // ONNX Runtime computes float16 in float32 on a CPU, so only the graph shows the dtype.
  const query =
    "SELECT DISTINCT t.dtype FROM nodes n JOIN tensors t ON t.graph = n.graph AND t.node = n.id WHERE n.graph = ? AND n.op = 'ReduceMean'";
  await server.runPasses(name, 'infer-shapes');
  assert.deepEqual(await server.querySql(query, name), [['float32']]);

  const shape = [1, 1, 2, 2];
  const attention = makeCase('Attention', [
    shape,
    shape,
    shape,
    makeConstant('', [false, false, true, true], [2, 2], 'bool'),
  ]);
  const [outputs] = await runModel(
    (await tryLegalize(attention, { unsupported: ['Attention'] })).model,
    createFeed(attention),
  );
  assert.deepEqual(
    [...outputs.y.data].map((value) => value === 0),
    [true, true, false, false],
  );
});

test('Abs of an unsigned integer is not negated', async () => {
  const source = makeCase('Abs', [makeTensor('', [2], 'uint32')]);
  assert.deepEqual((await tryLegalize(source, { unsupported: ['Abs'] })).operators, ['Identity']);
});

test('a node without an exact decomposition is refused', async () => {
  for (const source of [
    makeCase('Pow', [matrix, matrix]),
    makeCase('Pow', [[6], makeConstant('', [2], [1, 1])]),
    makeCase('Einsum', [[4, 4]], { equation: 'ii->i' }),
    makeCase('Div', [makeTensor('', matrix, 'int32'), makeTensor('', matrix, 'int32')]),
    makeCase('ReduceL2', [makeTensor('', matrix, 'int32')]),
    makeCase('Erf', [makeTensor('', matrix, 'float64')]),
    makeCase('ms.FusedConv', [image, [3, 4, 1, 1]], { activation: 'Custom' }),
    makeCase('ms.QuickGelu', [matrix], { future_attribute: 1 }),
    makeCase(
      'ms.GroupQueryAttention',
      makeGroupedOperands(1, 4, [5]),
      { ...groupedAttrs, smooth_softmax: 1 },
      withCaches,
    ),
  ]) {
    const { op } = source.nodes.at(-1);
    assert.equal(await tryLegalize(source, { unsupported: [op] }), undefined, op);
  }
});

const tensorKinds = {
  1: ['float32', Float32Array],
  6: ['int32', Int32Array],
  7: ['int64', BigInt64Array],
  9: ['bool', Uint8Array],
};

function readTensor(path) {
  const tensor = TensorProto.toObject(TensorProto.decode(readFileSync(path)), { longs: String, arrays: true });
  const [dtype, TypedArray] = tensorKinds[tensor.dataType];
  return new ort.Tensor(
    dtype,
    new TypedArray(Uint8Array.from(getTensorPayload(tensor)).buffer),
    tensor.dims.map(Number),
  );
}

test('the operators of the ONNX test data give their recorded outputs when decomposed', async (t) => {
  const decomposable = new Set([
    ...cases.map((source) => source.nodes.at(-1).op),
    'Tan',
    'Not',
    'Dropout',
    'ReduceLogSum',
    'NegativeLogLikelihoodLoss',
    'HannWindow',
  ]);
  let convertedCount = 0;
  for (const { name, directory } of listTestCases().filter((entry) => entry.directory.includes('/node/'))) {
    const bytes = readFileSync(join(directory, 'model.onnx'));
    const { node: nodes, input: inputs, output: outputs } = decodeModel(bytes).graph;
    const hasKnownTypes = [...inputs, ...outputs].every(({ type }) => tensorKinds[type.tensorType?.elemType]);
    if (nodes.length !== 1 || !decomposable.has(nodes[0].opType) || !hasKnownTypes) continue;
    const result = await tryLegalize(bytes, { opset: 18, unsupported: [nodes[0].opType] });
    if (!result) continue;
    const readTensors = (values, prefix) =>
      Object.fromEntries(
        values.map((value, i) => [value.name, readTensor(join(directory, `test_data_set_0/${prefix}_${i}.pb`))]),
      );
    const [actual] = await runModel(result.model, readTensors(inputs, 'input'));
    assert.doesNotThrow(() => assertSameOutputs(actual, readTensors(outputs, 'output')), name);
    convertedCount++;
  }
  t.diagnostic(`${convertedCount} models were decomposed`);
  assert.ok(convertedCount > 250);
});
