// `quantize`: the three modes against ONNX Runtime, scales and bias correction, and what it leaves or refuses.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { makeConstant, makeGraph, makeIfNode, makeNode, makeTensor, makeWeights, Random } from '../support/graphs.mjs';
import { decodeModel, getTensorPayload } from '../support/onnx.mjs';
import { createFeed, ort, runModel } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';
import { runtimeSkipReason } from '../support/tools.mjs';

const server = startSharedServer();
const needsRuntime = { skip: runtimeSkipReason };
const makePass = (params) => ({ name: 'quantize', params });
const x = makeTensor('x', [8, 64]);
const makeLinear = (weights = makeWeights('w', [64, 40])) =>
  makeGraph([x], [weights, makeNode('y', 'MatMul', ['x', 'w'])], ['y']);
const makeRawConstant = (name, elements, shape, dtype = 'float32') =>
  makeNode(name, 'Const', [], { value: { dtype, shape, data: Buffer.from(elements.buffer).toString('base64') } });
const sumSquares = (values) => values.reduce((sum, value) => sum + value * value, 0);
const assertRefusal = (name, params, status, detail) =>
  server.assertError(status, detail, 'POST', `/v1/graphs/${name}/passes`, { passes: [makePass(params)] });

function getRelativeError(actual, expected) {
  assert.deepEqual(actual.dims, expected.dims);
  const reference = Array.from(expected.data);
  return Math.sqrt(sumSquares(reference.map((value, i) => value - actual.data[i])) / sumSquares(reference));
}

function nestElements(elements, [size, ...dims]) {
  if (!dims.length) return Array.from(elements);
  const stride = elements.length / size;
  return Array.from({ length: size }, (_, i) => nestElements(elements.slice(i * stride, (i + 1) * stride), dims));
}

// Quantises `source`, optionally after a profile on `feed`. Resolves to the largest error of an output, and more.
async function quantizeGraph(source, params, { feed = createFeed(source), profiles = params.mode === 'static' } = {}) {
  const name = await server.submitGraph(source);
  if (profiles) {
    const inputs = Object.entries(feed).map(([key, { data, dims }]) => [key, nestElements(data, dims)]);
    await server.requestJson('POST', `/v1/graphs/${name}/profile`, { inputs: Object.fromEntries(inputs) });
  }
  const [report] = (await server.runPasses(name, makePass(params))).passes;
  const model = await server.exportGraph(name);
  const [expected] = await runModel(await server.exportGraph(name, 'onnx', 1), feed);
  const [actual] = await runModel(model, feed);
  const error = Math.max(...Object.keys(expected).map((key) => getRelativeError(actual[key], expected[key])));
  return { name, report, model, error, graph: decodeModel(model).graph };
}

const countOperators = ({ node }, op) => node.filter(({ opType }) => opType === op).length;
const assertBelow = (value, bound) => assert.ok(value < bound, `${value} is not below ${bound}`);

test('MatMul and Gemm of random shapes and attributes stay within the error of their bits', async () => {
  const variants = [
    [{ bits: 4, block_size: 16 }, 'MatMulNBits', 0.1],
    [{ bits: 4, block_size: 64 }, 'MatMulNBits', 0.1],
    [{ bits: 8 }, 'MatMulNBits', 0.012],
    [{ mode: 'dynamic' }, 'MatMulInteger', 0.012],
    ...(runtimeSkipReason ? [] : [[{ mode: 'static', headroom: 1 }, 'QuantizeLinear', 0.012]]),
  ];
  const random = new Random(1);
  const choose = (...items) => items[Math.floor(random.nextFloat() * items.length)];
  for (let i = 0; i < 25; i++) {
    const [params, op, bound] = variants[i % variants.length];
    const [depth, width, isGemm] = [choose(17, 32, 75, 130), choose(7, 32, 45, 70), choose(false, true, true)];
    const attrs = isGemm ? { transA: choose(0, 1), transB: choose(0, 1) } : {};
    if (isGemm && choose(false, true)) Object.assign(attrs, { alpha: -0.5, beta: 1.5 });
    const bias = isGemm ? choose([], [makeWeights('b', [width])], [makeWeights('b', [6, 1])]) : [];
    const nodes = [
      makeWeights('w', attrs.transB ? [width, depth] : [depth, width]),
      ...bias,
      makeNode('y', isGemm ? 'Gemm' : 'MatMul', ['x', 'w', ...bias.map(({ name }) => name)], attrs),
    ];
    const shape = attrs.transA ? [depth, 6] : [...(isGemm ? [] : [2]), 6, depth];
    const { name, graph, error } = await quantizeGraph(makeGraph([makeTensor('x', shape)], nodes, ['y']), params);
    assert.equal(countOperators(graph, op), 1);
    assert.ok(error > 0 && error < bound, `${error} for ${JSON.stringify({ params, attrs, depth, width })}`);
    assert.equal((await server.runPasses(name, makePass(params))).passes[0].changed, false);
  }
});

test('4-bit scales have less error than those from the extremes', async () => {
  const random = new Random(2);
  const weights = Float32Array.from({ length: 64 * 64 }, () => random.nextFloats(4).reduce((a, b) => a + b));
  const nodes = [makeRawConstant('w', weights, [64, 64]), makeNode('y', 'Gemm', ['x', 'w'], { transB: 1 })];
  const { graph } = await quantizeGraph(makeGraph([x], nodes, ['y']), { bits: 4 });
  const [codes, scaleBytes] = graph.node[0].input
    .slice(1)
    .map((input) => Uint8Array.from(getTensorPayload(graph.initializer.find(({ name }) => name === input))));
  const scales = new Float32Array(scaleBytes.buffer);
  const errors = weights.map((weight, i) => weight - (((codes[i >> 1] >> (4 * (i & 1))) & 15) - 8) * scales[i >> 5]);
  const baseline = weights.map((weight, i) => {
    const scale = weights.subarray(i & ~31, (i | 31) + 1).reduce((a, b) => (Math.abs(b) > Math.abs(a) ? b : a)) / -8;
    return weight - Math.min(Math.round(weight / scale), 7) * scale;
  });
  assertBelow(sumSquares(errors), 0.93 * sumSquares(baseline));
});

test('with a profile, the rounding cancels the bias that the mean of the input causes', needsRuntime, async () => {
  const feed = { x: new ort.Tensor(Float32Array.from(new Random(3).nextFloats(8 * 64, 0.9, 1.1)), [8, 64]) };
  const uncorrected = await quantizeGraph(makeLinear(), { bits: 4 }, { feed });
  const corrected = await quantizeGraph(makeLinear(), { bits: 4 }, { feed, profiles: true });
  assertBelow(corrected.error, 0.5 * uncorrected.error);
  assert.equal(corrected.model.length, uncorrected.model.length);
});

test('a weight of several panels and chunks is quantised in both layouts', async () => {
  const weights = Float32Array.from(new Random(4).nextFloats(64 * 5000));
  for (const transB of [0, 1]) {
    const constant = makeRawConstant('w', weights, transB ? [5000, 64] : [64, 5000]);
    const source = makeGraph([x], [constant, makeNode('y', 'Gemm', ['x', 'w'], { transB })], ['y']);
    assertBelow((await quantizeGraph(source, { mode: 'dynamic' })).error, 0.012);
  }
});

test('float16 weights get float16 scales', async () => {
  const weights = Float16Array.from(new Random(5).nextFloats(64 * 40));
  const nodes = [
    makeRawConstant('w', weights, [64, 40], 'float16'),
    makeNode('narrow', 'Cast', ['x'], { to: 10 }),
    makeNode('product', 'MatMul', ['narrow', 'w']),
    makeNode('y', 'Cast', ['product'], { to: 1 }),
  ];
  const { graph, error } = await quantizeGraph(makeGraph([x], nodes, ['y']), { bits: 4 });
  assert.deepEqual(graph.initializer.map(({ dataType }) => dataType).sort(), [10, 2]);
  assertBelow(error, 0.1);
});

test('an embedding has int8 rows, unless they are short or it is gathered along axis 1', async () => {
  const feed = { ids: new ort.Tensor('int64', [3n, -1n, 0n, 7n], [2, 2]) };
  for (const [width, axis, count] of [
    [48, 0, 1],
    [8, 0, 0],
    [48, 1, 0],
  ]) {
    const nodes = [makeWeights('table', [20, width]), makeNode('y', 'Gather', ['table', 'ids'], { axis })];
    const source = makeGraph([makeTensor('ids', [2, 2], 'int64')], nodes, ['y']);
    const { report, error } = await quantizeGraph(source, { bits: 4 }, { feed });
    assert.equal(report.stats.quantized, count);
    assertBelow(error, 0.006);
  }
});

test('a tied embedding is quantised through its Transpose', needsRuntime, async () => {
  const nodes = [
    makeWeights('table', [50, 64]),
    makeNode('rows', 'Gather', ['table', 'ids']),
    makeNode('head', 'Transpose', ['table'], { perm: [1, 0] }),
    makeNode('y', 'MatMul', ['rows', 'head']),
  ];
  const source = makeGraph([makeTensor('ids', [3], 'int32')], nodes, ['y']);
  const feed = { ids: new ort.Tensor('int32', [3, 49, 0], [3]) };
  for (const mode of ['weights', 'dynamic', 'static']) {
    const { graph, error } = await quantizeGraph(source, { mode }, { feed });
    assert.ok(!graph.initializer.some(({ name }) => name === 'table'));
    assertBelow(error, 0.012);
  }
});

test('a weight that two branches share is quantised once', async () => {
  const makeBranch = (name) => makeGraph([], [makeNode(name, 'MatMul', ['x', 'w'])], [name]);
  const nodes = [makeWeights('w', [64, 40]), makeIfNode('y', 'c', makeBranch('a'), makeBranch('b'))];
  const source = makeGraph([x, makeTensor('c', [], 'bool')], nodes, ['y']);
  for (const mode of ['weights', 'dynamic']) {
    const { report, graph, error } = await quantizeGraph(source, { mode });
    assert.equal(report.stats.quantized, 2);
    assert.equal(graph.initializer.length, 2);
    assertBelow(error, 0.012);
  }
});

const convolutional = makeGraph(
  [makeTensor('x', [2, 4, 8, 8])],
  [
    makeWeights('w1', [8, 4, 3, 3]),
    makeWeights('b1', [8]),
    makeNode('c1', 'Conv', ['x', 'w1', 'b1'], { pads: [1, 1, 1, 1] }),
    makeNode('r1', 'Relu', ['c1']),
    makeWeights('w2', [8, 2, 1, 1]),
    makeNode('c2', 'Conv', ['r1', 'w2'], { group: 4 }),
    makeNode('sum', 'Add', ['c2', 'r1']),
    makeNode('pool', 'MaxPool', ['sum'], { kernel_shape: [2, 2], strides: [2, 2] }),
    makeNode('flat', 'Flatten', ['pool']),
    makeWeights('w3', [128, 10]),
    makeNode('y', 'Gemm', ['flat', 'w3']),
  ],
  ['y'],
);

test('the mode "static" quantises the tensors between integer kernels, and replays', needsRuntime, async () => {
  const { name, graph, error, model } = await quantizeGraph(convolutional, { mode: 'static' });
  const quantized = graph.node.filter(({ opType }) => opType === 'QuantizeLinear').map(({ input }) => input[0]);
  assert.deepEqual(quantized.sort(), ['c2', 'flat', 'pool', 'r1', 'sum', 'x']);
  assertBelow(error, 0.02);
  const feed = createFeed(convolutional);
  const session = await ort.InferenceSession.create(model, { graphOptimizationLevel: 'all' });
  assertBelow(getRelativeError((await session.run(feed)).y, (await runModel(model, feed))[0].y), 0.1);
  await session.release();
  const { problems, replayed } = await server.requestJson('POST', '/v1/check', { graph: name, replay: true });
  assert.deepEqual([problems, replayed > 0], [[], true]);
});

test('the other modes quantise only the weights of a convolution', async () => {
  const { graph, error } = await quantizeGraph(convolutional, {});
  assert.deepEqual([countOperators(graph, 'DequantizeLinear'), countOperators(graph, 'QuantizeLinear')], [2, 0]);
  assertBelow(error, 0.02);
});

test('"headroom" widens a range, but not beyond the bounds of a Clip', needsRuntime, async () => {
  const clip = [
    makeConstant('low', [0], []),
    makeConstant('high', [1.25], []),
    makeNode('a', 'Clip', ['x', 'low', 'high']),
  ];
  for (const [prefix, headroom, expected] of [
    [[makeNode('a', 'Relu', ['x'])], 1, 1],
    [[makeNode('a', 'Relu', ['x'])], 2, 2],
    [clip, 2, 1.25],
  ]) {
    const source = makeGraph([x], [...prefix, makeWeights('w', [64, 4]), makeNode('y', 'MatMul', ['a', 'w'])], ['y']);
    const feed = { x: new ort.Tensor(Float32Array.from(new Random(6).nextFloats(8 * 64, -1, 1)), [8, 64]) };
    const { graph } = await quantizeGraph(source, { mode: 'static', headroom }, { feed });
    const { input } = graph.node.find(({ opType }) => opType === 'QuantizeLinear');
    const scale = Buffer.from(getTensorPayload(graph.initializer.find(({ name }) => name === input[1]))).readFloatLE();
    assertBelow(Math.abs((255 * scale) / expected - 1), 0.02);
  }
});

test('a channel of zeros keeps its bias', needsRuntime, async () => {
  const nodes = [
    makeConstant('w', Array(128).fill(0), [64, 2]),
    makeConstant('b', [1000.5, -0.3], [2]),
    makeNode('y', 'Gemm', ['x', 'w', 'b']),
  ];
  assertBelow((await quantizeGraph(makeGraph([x], nodes, ['y']), { mode: 'static' })).error, 1e-6);
});

test('"max_error" keeps nodes until the bound is met', needsRuntime, async () => {
  for (const params of [{ mode: 'static' }, { bits: 4 }]) {
    const bound = (await quantizeGraph(convolutional, params, { profiles: true })).error * 0.8;
    const { error, report } = await quantizeGraph(convolutional, { ...params, max_error: bound }, { profiles: true });
    assertBelow(error, bound);
    assert.ok(report.stats.quantized > 0 && report.notes.length > 0, JSON.stringify(report));
  }
});

test('a kept node, a kept weight and an unsuitable weight do not change', async () => {
  const infinite = Float32Array.from({ length: 64 * 40 }, (_, i) => (i === 77 ? -Infinity : 1));
  const shallow = makeGraph([makeTensor('x', [2, 3])], makeLinear(makeWeights('w', [3, 9])).nodes, ['y']);
  for (const [source, params, remark] of [
    [makeLinear(), { keep: ['y'] }],
    [makeLinear(), { keep: ['w'] }],
    [makeLinear(makeRawConstant('w', infinite, [64, 40])), {}, /NaN or an infinity/],
    [makeLinear(makeWeights('w', [2, 64, 4])), {}, /rank 3/],
    [makeGraph([x], [...makeLinear().nodes, makeNode('z', 'Neg', ['w'])], ['y', 'z']), {}, /also reads its weight/],
    [shallow, {}, /no smaller than its 3 inputs/],
  ]) {
    const [report] = (await server.runPasses(await server.submitGraph(source), makePass(params))).passes;
    assert.equal(report.changed, false);
    if (remark) assert.match(JSON.stringify(report.notes), remark);
  }
});

test('invalid parameters, a missing profile and an old opset are refused', async () => {
  const name = await server.submitGraph(makeLinear());
  await assertRefusal(name, { bits: 5 }, 400, /"bits" is 5/);
  await assertRefusal(name, { bits: 4, mode: 'dynamic' }, 400, /"bits" is 4/);
  await assertRefusal(name, { block_size: 48 }, 400, /power of 2/);
  await assertRefusal(name, { headroom: 0.5 }, 400, /at least 1/);
  await assertRefusal(name, { mode: 'static' }, 422, /profile/);
  await server.runPasses(name, { name: 'convert-opset', params: { opset: 10 } });
  await assertRefusal(name, { mode: 'dynamic' }, 422, /needs opset 11.*convert-opset/);
});
