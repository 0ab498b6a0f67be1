// `convert-precision`: rounding, the placement of Casts, what stays in float32, control flow and functions.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import {
  makeConstant,
  makeGraph,
  makeIfNode,
  makeInt64Vector,
  makeNode,
  makeScalar,
  makeTensor,
  makeWeights,
  Random,
} from '../support/graphs.mjs';
import { decodeModel, getTensorPayload, makeOnnxModel, makeValueInfo } from '../support/onnx.mjs';
import { createControlFlowGraph } from '../support/random-flow.mjs';
import { createRandomGraph, listSeeds } from '../support/random-graph.mjs';
import { assertSameOutputs, createFeed, ort, runModel } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';
import { runtimeSkipReason } from '../support/tools.mjs';

const server = startSharedServer();
const makePass = (dtype, params) => ({ name: 'convert-precision', params: { dtype, ...params } });
const FLOAT32_MIN = -3.4028234663852886e38;
const x = makeTensor('x', ['n', 20]);
const weights = makeWeights('w', [20, 20]);
const makeCast = (name, input, to) => makeNode(name, 'Cast', [input], { to });
const linear = makeGraph([x], [weights, makeNode('p', 'MatMul', ['x', 'w']), makeNode('y', 'Relu', ['p'])], ['y']);

// Resolves to the dtype of each tensor, by name.
async function getDtypes(name) {
  await server.runPasses(name, 'infer-shapes');
  return Object.fromEntries(await server.querySql('SELECT name, dtype FROM tensors WHERE graph = ?', name));
}

// Converts `source`, and checks its outputs, the number of Casts, the dtypes of the tensors that `float16` and
// `float32` list, and that a second run changes nothing.
async function assertConversion(source, { params, casts, float16 = '', float32 = '', feed, tolerance = 5e-3 }) {
  const name = await server.submitGraph(source);
  const pass = makePass('float16', params);
  const [report] = (await server.runPasses(name, pass)).passes;
  const text = String(await server.exportGraph(name, 'text'));
  const inputs = feed ?? createFeed(source);
  const [expected] = await runModel(await server.exportGraph(name, 'onnx', 1), inputs);
  assertSameOutputs((await runModel(await server.exportGraph(name), inputs))[0], expected, tolerance);
  if (casts !== undefined) assert.equal(report.stats.casts, casts, text);
  if (!params?.keep) assert.equal((await server.runPasses(name, pass)).passes[0].changed, false, text);
  const dtypes = await getDtypes(name);
  for (const [dtype, names] of Object.entries({ float16, float32 }))
    for (const tensor of names.split(' ').filter(Boolean)) assert.equal(dtypes[tensor], dtype, `${tensor} in ${text}`);
  return { name, report };
}

// Resolves to the bytes of `elements` after their conversion.
async function convertElements(elements, sourceDtype, dtype) {
  const value = { dtype: sourceDtype, shape: [elements.length], data: Buffer.from(elements.buffer).toString('base64') };
  // Unlike a constant, the default of an input is converted whatever its range.
  const input = { ...makeTensor('x', [elements.length], sourceDtype), default: value };
  const name = await server.submitGraph(makeGraph([input], [makeNode('y', 'Identity', ['x'])], ['y']));
  await server.runPasses(name, makePass(dtype, { keep_io: false }));
  const [tensor] = decodeModel(await server.exportGraph(name)).graph.initializer;
  return Uint8Array.from(getTensorPayload(tensor)).buffer;
}

const allPatterns = Uint16Array.from({ length: 65536 }, (_, i) => i);
const decodeBfloat16 = (bits) => new Float32Array(Uint32Array.from(bits, (value) => value << 16).buffer);
const findMismatch = (actual, expected) => expected.findIndex((value, i) => !Object.is(value, actual[i]));

test('every 16-bit number widens exactly', async () => {
  const fromFloat16 = new Float32Array(await convertElements(allPatterns, 'float16', 'float32'));
  assert.equal(findMismatch(fromFloat16, new Float16Array(allPatterns.buffer)), -1);
  const fromBfloat16 = new Float32Array(await convertElements(allPatterns, 'bfloat16', 'float32'));
  assert.equal(findMismatch(fromBfloat16, decodeBfloat16(allPatterns)), -1);
});

test('narrowing rounds to the nearest even number, and saturates', async () => {
  // Ties and their neighbours, at both ends of each exponent.
  const patterns = [...allPatterns]
    .filter((high) => high % 128 < 4 || high % 128 > 123)
    .flatMap((high) => [0x1000, 0x3000, 0xfff, 0x8000, 0x8001, 0].map((low) => (high << 16) | low));
  const elements = new Float32Array(Uint32Array.from(patterns).buffer);
  const clamp = (value, limit) => (Number.isFinite(value) ? Math.max(-limit, Math.min(limit, value)) : value);
  const float16 = new Float16Array(await convertElements(elements, 'float32', 'float16'));
  assert.equal(
    findMismatch(
      float16,
      elements.map((value) => Math.f16round(clamp(value, 65504))),
    ),
    -1,
  );
  const roundToBfloat16 = (value, i) => {
    const [high, low] = [patterns[i] >>> 16, patterns[i] & 0xffff];
    if (!Number.isFinite(value)) return value;
    const roundsUp = (low > 0x8000 || (low === 0x8000 && high % 2 === 1)) && (high & 0x7fff) !== 0x7f7f;
    return decodeBfloat16([high + Number(roundsUp)])[0];
  };
  const bfloat16 = decodeBfloat16(new Uint16Array(await convertElements(elements, 'float32', 'bfloat16')));
  assert.equal(findMismatch(bfloat16, elements.map(roundToBfloat16)), -1);
});

test('the interface keeps its dtypes unless keep_io is false', async () => {
  const { name, report } = await assertConversion(linear, { casts: 2, float16: 'w p', float32: 'x y' });
  assert.deepEqual([report.stats.converted, report.stats.constants_converted], [2, 1]);
  assert.match(String(await server.requestBytes('GET', `/v1/graphs/${name}/blame?node=w`)), /convert-constant/);
  await server.runPasses(name, makePass('float16', { keep_io: false }));
  assert.equal(await server.listOperators(name), 'MatMul Relu');
  assert.deepEqual(await getDtypes(name), { x: 'float16', w: 'float16', p: 'float16', y: 'float16' });
});

test('a kept node computes in float32 with its exact weights, which are not duplicated', async () => {
  const nodes = [
    weights,
    makeNode('t', 'Transpose', ['w']),
    makeNode('p', 'MatMul', ['x', 't']),
    makeNode('y', 'MatMul', ['p', 'w']),
  ];
  const { name } = await assertConversion(makeGraph([x], nodes, ['y']), {
    params: { keep: ['p'] },
    casts: 3,
    float32: 'w t p',
  });
  assert.deepEqual(await server.querySql("SELECT count(*) FROM nodes WHERE graph = ? AND op = 'Const'", name), [[1]]);
});

test('data movement takes the dtype that needs fewer Casts', async () => {
  const split = makeNode('s', 'Split', ['x'], { axis: 1, num_outputs: 2 }, { outputs: ['a', 'b'] });
  await assertConversion(makeGraph([x], [split, makeNode('y', 'Add', ['a', 'b'])], ['y']), {
    casts: 2,
    float16: 'a b',
  });
  const concat = [makeNode('c', 'Concat', ['x', 'z'], { axis: 0 }), makeNode('y', 'Relu', ['c'])];
  await assertConversion(makeGraph([x, makeTensor('z', ['n', 20])], concat, ['y']), { casts: 2, float32: 'c' });
  await assertConversion(makeGraph([x], [makeNode('y', 'Transpose', ['x'])], ['y']), { casts: 0 });
});

test('existing Casts are reused or removed, except one that only rounds', async () => {
  const mixed = [
    makeCast('h', 'x', 10),
    makeNode('a', 'Tanh', ['h']),
    makeCast('f', 'a', 1),
    makeNode('y', 'Neg', ['f']),
  ];
  await assertConversion(makeGraph([x], mixed, ['y']), { casts: 2, float16: 'h a' });
  const roundTrip = makeGraph([x], [makeCast('h', 'x', 10), makeCast('y', 'h', 1)], ['y']);
  await assertConversion(roundTrip, { casts: 2, tolerance: 0 });
  const redundant = [makeNode('a', 'Tanh', ['x']), makeCast('h', 'a', 10), makeCast('y', 'h', 1)];
  await assertConversion(makeGraph([x], redundant, ['y']), { casts: 2 });
  const like = [makeScalar('k', 2, 'int64'), makeNode('c', 'CastLike', ['k', 'x']), makeNode('y', 'Mul', ['x', 'c'])];
  await assertConversion(makeGraph([x], like, ['y']), { float32: 'y' });
});

test('an output may be an input, a constant, or used twice', async () => {
  const nodes = [weights, makeNode('a', 'MatMul', ['x', 'w']), makeCast('b', 'a', 1), makeNode('y', 'Neg', ['a'])];
  await assertConversion(makeGraph([x], nodes, ['x', 'w', 'a', 'b', 'y']), { float32: 'x w a b y' });
});

test("a mask's minimum stays in float32 up to the Softmax, also for a row that is masked entirely", async () => {
  const nodes = [
    weights,
    makeScalar('lowest', FLOAT32_MIN),
    makeScalar('zero', 0),
    makeNode('bias', 'Where', ['mask', 'zero', 'lowest']),
    makeNode('scores', 'MatMul', ['x', 'w']),
    makeNode('masked', 'Add', ['scores', 'bias']),
    makeNode('p', 'Softmax', ['masked']),
    makeNode('q', 'MatMul', ['p', 'w']),
    makeNode('y', 'Neg', ['q']),
  ];
  const source = makeGraph([x, makeTensor('mask', ['n', 20], 'bool')], nodes, ['y']);
  const feed = createFeed(source);
  feed.mask.data.fill(0, 0, 20);
  const { report } = await assertConversion(source, { feed, float16: 'w scores q', float32: 'lowest masked p' });
  assert.deepEqual(
    report.notes.map(({ name }) => name),
    ['masked', 'p'],
  );
  assert.match(report.notes[0].reason, /beyond the range/);
});

test('the bounds of a Clip and the mask of an Attention saturate', async () => {
  const clip = [
    makeScalar('low', 0),
    makeScalar('high', -FLOAT32_MIN),
    makeNode('c', 'Clip', ['x', 'low', 'high']),
    makeNode('y', 'Neg', ['c']),
  ];
  await assertConversion(makeGraph([x], clip, ['y']), { casts: 2, float16: 'high c' });
  const nodes = [
    makeScalar('lowest', FLOAT32_MIN),
    makeScalar('zero', 0),
    makeNode('bias', 'Where', ['mask', 'zero', 'lowest']),
    makeNode('a', 'Attention', ['q', 'q', 'q', 'bias']),
    makeNode('y', 'Neg', ['a']),
  ];
  const source = makeGraph([makeTensor('q', [1, 2, 3, 4]), makeTensor('mask', [3, 3], 'bool')], nodes, ['y'], {
    opset: 23,
  });
  const feed = { ...createFeed(source), mask: new ort.Tensor('bool', [1, 0, 0, 1, 1, 0, 1, 1, 1], [3, 3]) };
  const { name } = await assertConversion(source, { feed, float16: 'a', float32: 'bias' });
  assert.match(await server.listOperators(name), /Max/);
});

const makeNormalization = (epsilon) =>
  makeGraph(
    [x],
    [
      makeInt64Vector('axes', [1]),
      makeScalar('epsilon', epsilon),
      makeNode('a', 'Abs', ['x']),
      makeNode('square', 'Mul', ['a', 'a']),
      makeNode('mean', 'ReduceMean', ['square', 'axes']),
      makeNode('sum', 'Add', ['mean', 'epsilon']),
      makeNode('root', 'Sqrt', ['sum']),
      makeNode('quotient', 'Div', ['a', 'root']),
      makeNode('y', 'Neg', ['quotient']),
    ],
    ['y'],
  );
const makeUniformFeed = (value) => ({ x: new ort.Tensor(new Float32Array(20).fill(value), [1, 20]) });

test('squares and a tiny epsilon stay in float32', async () => {
  await assertConversion(makeNormalization(0.01), {
    feed: makeUniformFeed(1000),
    float32: 'square mean sum root',
    float16: 'a quotient',
  });
  await assertConversion(makeNormalization(1e-12), { feed: makeUniformFeed(0), float32: 'epsilon root quotient' });
});

test('measured ranges replace the list of operators that may overflow', { skip: runtimeSkipReason }, async () => {
  const nodes = [
    makeScalar('gain', 100),
    makeNode('a', 'Abs', ['x']),
    makeNode('square', 'Mul', ['a', 'a']),
    makeNode('root', 'Sqrt', ['square']),
    makeNode('b', 'Neg', ['root']),
    makeNode('large', 'Mul', ['b', 'gain']),
    makeNode('y', 'Div', ['large', 'gain']),
  ];
  for (const [value, dtype] of [
    [2, 'float16'],
    [1000, 'float32'],
  ]) {
    const name = await server.submitGraph(makeGraph([x], nodes, ['y']));
    await server.requestJson('POST', `/v1/graphs/${name}/profile`, { inputs: { x: [Array(20).fill(value)] } });
    await server.runPasses(name, makePass('float16'));
    const [{ y }] = await runModel(await server.exportGraph(name), makeUniformFeed(value));
    assert.equal(y.data[0], -value);
    const dtypes = await getDtypes(name);
    assert.deepEqual([dtypes.a, dtypes.square, dtypes.large], ['float16', dtype, dtype]);
  }
});

test('sizes, positions and the arguments of periodic functions stay in float32', async () => {
  const nodes = [
    makeCast('position', 'ids', 1),
    makeScalar('frequency', 0.9876),
    makeNode('angle', 'Mul', ['position', 'frequency']),
    makeNode('sine', 'Sin', ['angle']),
    makeNode('product', 'Mul', ['sine', 'x']),
    makeNode('y', 'Neg', ['product']),
    makeNode('scaled', 'Mul', ['time', 'frequency']),
    makeCast('index', 'scaled', 7),
  ];
  const source = makeGraph([x, makeTensor('ids', [1], 'int64'), makeTensor('time', [1])], nodes, ['y', 'index']);
  const feed = {
    ...makeUniformFeed(1),
    ids: new ort.Tensor('int64', [70001n]),
    time: new ort.Tensor('float32', [9001]),
  };
  await assertConversion(source, { feed, float32: 'position angle scaled', float16: 'product' });
});

test('operands whose dtype the schema fixes, and unknown operators, keep their dtypes', async () => {
  const nodes = [
    makeConstant('scales', [1, 1, 1.7, 1.7], [4]),
    makeNode('a', 'Tanh', ['image']),
    makeNode('r', 'Resize', ['a', '', 'scales']),
    makeNode('y', 'Neg', ['r']),
  ];
  await assertConversion(makeGraph([makeTensor('image', [1, 1, 10, 10])], nodes, ['y']), {
    float16: 'r',
    float32: 'scales',
  });
  const custom = makeNode('c', 'Custom', ['p', 'w'], {}, { domain: 'example' });
  const name = await server.submitGraph(
    makeGraph([x], [...linear.nodes, custom, makeNode('z', 'Add', ['c', 'p'])], ['y', makeTensor('z', ['n', 20])]),
  );
  const [report] = (await server.runPasses(name, makePass('float16'))).passes;
  assert.deepEqual(
    report.notes.map((note) => note.name),
    ['c', 'z'],
  );
  assert.match(String(await server.exportGraph(name, 'text')), /Custom\(Cast_\d+, w\)/);
});

test('bodies and sequences are converted, without a Cast in the loop', async () => {
  const body = makeGraph(
    [
      makeTensor('i', [], 'int64'),
      makeTensor('go', [], 'bool'),
      makeTensor('h', ['n', 20]),
      { name: 's', type: { kind: 'sequence', element: { dtype: 'float32' } } },
    ],
    [
      makeNode('more', 'Identity', ['go']),
      makeNode('p', 'MatMul', ['h', 'w']),
      makeIfNode(
        'next',
        'flag',
        makeGraph([], [makeNode('t', 'Tanh', ['p'])], ['t']),
        makeGraph([], [makeNode('u', 'Sigmoid', ['p'])], ['u']),
      ),
      makeNode('longer', 'SequenceInsert', ['s', 'next']),
    ],
    ['more', 'next', 'longer'],
  );
  const nodes = [
    weights,
    makeScalar('count', 3, 'int64'),
    makeNode('empty', 'SequenceEmpty', []),
    makeNode('loop', 'Loop', ['count', '', 'x', 'empty'], {}, { graphs: { body }, outputs: ['last', 'all'] }),
    makeNode('y', 'ConcatFromSequence', ['all'], { axis: 0 }),
  ];
  await assertConversion(makeGraph([x, makeTensor('flag', [], 'bool')], nodes, ['y']), {
    casts: 2,
    float16: 'w h p next last',
    tolerance: 0.02,
  });
});

test("a body's value_info for an outer tensor does not contradict its new dtype", async () => {
  const makeBranch = (opType) => ({
    name: opType,
    node: [{ opType, input: ['a'], output: [opType] }],
    output: [makeValueInfo(opType, 1, [2])],
    valueInfo: [makeValueInfo('a', 1, [2])],
  });
  const attribute = [
    { name: 'then_branch', type: 5, g: makeBranch('Neg') },
    { name: 'else_branch', type: 5, g: makeBranch('Abs') },
  ];
  const model = makeOnnxModel({
    node: [
      { opType: 'Tanh', input: ['x'], output: ['a'] },
      { opType: 'If', input: ['flag'], output: ['y'], attribute },
    ],
    input: [makeValueInfo('x', 1, [2]), makeValueInfo('flag', 9, [])],
    output: [makeValueInfo('y', 1, [2])],
  });
  const feed = createFeed({ inputs: [makeTensor('x', [2]), makeTensor('flag', [], 'bool')] });
  await assertConversion(model, { feed, float16: 'a' });
});

const layer = {
  name: 'Layer',
  domain: 'local',
  ...makeGraph(['u', 'v'], [makeNode('m', 'MatMul', ['u', 'v']), makeNode('o', 'Tanh', ['m'])], ['o']),
};
const makeCall = (name, inputs) => makeNode(name, 'Layer', inputs, {}, { domain: 'local' });

test('a function is converted in place, and a kept call is inlined', async () => {
  const source = makeGraph([x], [weights, makeCall('a', ['x', 'w']), makeCall('y', ['a', 'w'])], ['y'], {
    functions: [layer],
  });
  const { name } = await assertConversion(source, { casts: 2, float16: 'w a', tolerance: 0.02 });
  assert.equal(await server.listOperators(name), 'Cast Cast Layer Layer MatMul Tanh');
  const { report } = await assertConversion(source, { params: { keep: ['a'] }, float32: 'w', tolerance: 0.02 });
  assert.equal(report.stats.inlined, 1);
});

test('a function whose calls have different dtypes is inlined', async () => {
  const nodes = [weights, makeCall('y', ['x', 'w']), makeCall('z', ['d', 'd'])];
  const source = makeGraph([x, makeTensor('d', [2, 2], 'float64')], nodes, ['y', 'z'], { functions: [layer] });
  const { report } = await assertConversion(source, { float16: 'w' });
  assert.equal(report.stats.inlined, 2);
});

test('bfloat16 converts to both dtypes that ONNX Runtime can run', async () => {
  const feed = createFeed(linear);
  for (const dtype of ['float32', 'float16']) {
    const name = await server.submitGraph(linear);
    await server.runPasses(name, makePass('bfloat16'));
    assert.equal((await getDtypes(name)).w, 'bfloat16');
    await server.runPasses(name, makePass(dtype));
    assert.equal((await getDtypes(name)).w, dtype);
    assert.equal(await server.listOperators(name), dtype === 'float32' ? 'MatMul Relu' : 'Cast Cast MatMul Relu');
    const [expected] = await runModel(await server.exportGraph(name, 'onnx', 1), feed);
    assertSameOutputs((await runModel(await server.exportGraph(name), feed))[0], expected, 0.02);
  }
});

test('bfloat16 needs an opset that defines it', async () => {
  const request = { passes: [makePass('bfloat16')] };
  const old = await server.submitGraph({ ...linear, opset: 12 });
  await server.assertError(422, /needs opset 13.*convert-opset/, 'POST', `/v1/graphs/${old}/passes`, request);
  const name = await server.submitGraph(makeGraph([x], [makeNode('y', 'Elu', ['x'])], ['y']));
  const [report] = (await server.runPasses(name, makePass('bfloat16'))).passes;
  assert.equal(report.changed, false);
  assert.match(report.notes[0].reason, /does not accept the dtype/);
});

test('a batch Transpose before a MatMul survives the optimiser of ONNX Runtime', async () => {
  const nodes = [
    weights,
    makeWeights('scale', [20]),
    makeNode('a', 'LayerNormalization', ['b', 'scale']),
    makeNode('t', 'Transpose', ['a'], { perm: [1, 0, 2] }),
    makeNode('y', 'MatMul', ['t', 'w']),
  ];
  const { name } = await assertConversion(makeGraph([makeTensor('b', [2, 3, 20])], nodes, ['y']), {
    float32: 't',
    float16: 'w a',
  });
  await (await ort.InferenceSession.create(await server.exportGraph(name), { logSeverityLevel: 4 })).release();
});

// Rounding can flip a comparison in a random graph, so this checks the result's types and not its values.
test('random graphs load and run after any sequence of conversions', async () => {
  for (const seed of listSeeds(16)) {
    const random = new Random(seed);
    const source = seed % 2 ? createRandomGraph(seed) : createControlFlowGraph(seed, { asOnnx: true });
    const name = await server.submitGraph(source);
    const feed = createFeed(source);
    const listTypes = async () =>
      Object.entries((await runModel(await server.exportGraph(name), feed))[0]).map(([key, { type }]) => [key, type]);
    const expected = await listTypes();
    const keep = source.nodes.filter(() => random.nextBoolean(0.15)).map((node) => node.name);
    const [first] = (await server.runPasses(name, makePass('float16', { keep }))).passes;
    assert.deepEqual(await listTypes(), expected, `seed ${seed}`);
    if (source.opset >= 13) await server.runPasses(name, makePass('bfloat16'));
    const [last] = (await server.runPasses(name, makePass('float32'))).passes;
    assert.deepEqual(await listTypes(), expected, `seed ${seed}`);
    assert.ok(last.stats.casts <= first.stats.casts, `seed ${seed}`);
    assert.doesNotMatch(String(await server.exportGraph(name, 'text')), /\bb?float16\[/, `seed ${seed}`);
  }
});
