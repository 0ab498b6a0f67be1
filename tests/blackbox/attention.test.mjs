// fuse-attention: what it fuses, what it leaves, and that ONNX Runtime computes the same outputs afterwards.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import {
  addNanGuard,
  addRotation,
  GraphBuilder,
  LOWEST,
  makeAttention,
  makeMergedHeadAttention,
  maskForms,
  rotationForms,
} from '../support/attention.mjs';
import { makeGraph, makeIfNode, makeNode, makeTensor, Random } from '../support/graphs.mjs';
import { assertRewrite, assertSameOutputs, createFeed, runModel } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const SIZES = { batch: 2, context_batch: 2, sequence: 3, keys: 3, past: 0 };
const MASK_SHAPE = ['batch', 1, 'sequence', 'keys'];

// The first row of the input "visible" is fully masked.
function createMaskedFeed(source, sizes) {
  const feed = createFeed(source, { ...SIZES, ...sizes });
  feed.visible?.data.fill(0, 0, feed.visible.dims.at(-1));
  return feed;
}

// Checks the outputs, the count of each operator in `expectedCounts`, and that a second run changes nothing.
async function assertFused(source, expectedCounts = {}, { sizes = [{}], params, firstPass } = {}) {
  const name = await server.submitGraph(source);
  if (firstPass) await server.runPasses(name, firstPass);
  const [report] = (await server.runPasses(name, { name: 'fuse-attention', params })).passes;
  const operators = (await server.listOperators(name)).split(' ');
  const counts = { Attention: 1, Softmax: 0, ...expectedCounts };
  const actualCounts = Object.keys(counts).map((op) => [op, operators.filter((other) => other === op).length]);
  assert.deepEqual(Object.fromEntries(actualCounts), counts, `${operators} ${JSON.stringify(report.notes)}`);
  const feeds = sizes.map((choice) => createMaskedFeed(source, choice));
  const expected = await runModel(await server.exportGraph(name, 'onnx', 1), ...feeds);
  const actual = await runModel(await server.exportGraph(name), ...feeds);
  const tolerance = source.nodes.some((node) => node.attrs?.to === 10) ? 1e-2 : 1e-4;
  for (const [i, outputs] of actual.entries()) assertSameOutputs(outputs, expected[i], tolerance);
  assert.equal((await server.runPasses(name, { name: 'fuse-attention', params })).passes[0].changed, false);
  return { name, report, output: Object.values(actual[0])[0].data };
}

async function assertSkipped(source, expectedReason) {
  const [report] = (await server.runPasses(await server.submitGraph(source), 'fuse-attention')).passes;
  assert.equal(report.changed, false);
  const reasons = (report.notes ?? []).map((remark) => remark.reason);
  if (expectedReason) assert.match(reasons.join('\n'), expectedReason);
  assert.equal(reasons.length, expectedReason ? 1 : 0);
}

// Attention on inputs of the given shapes. `editScores` takes the builder and the scores.
function makePlainAttention(shapes, editScores = (_, scores) => scores, axis = -1) {
  const builder = new GraphBuilder();
  const [query, transposedKey, value] = shapes.map((shape, i) => builder.addInput('qkv'[i], shape));
  const scores = editScores(builder, builder.addNode('MatMul', [query, transposedKey]));
  return builder.buildGraph([builder.addNode('MatMul', [builder.addNode('Softmax', [scores], { axis }), value])]);
}

const PLAIN_SHAPES = [
  [2, 2, 3, 4],
  [2, 2, 4, 3],
  [2, 2, 3, 5],
];

test('the scale may be anywhere, and the head transposes are absorbed', async () => {
  for (const scaleAt of [[], ['query'], ['key'], ['scores'], ['query', 'key', 'scores']])
    await assertRewrite(
      server,
      'fuse-attention',
      makeAttention({ scaleAt }),
      'Attention MatMul MatMul MatMul Reshape Reshape',
    );
  await assertFused(makeAttention({ usesEinsum: true, isPacked: true }), { Einsum: 0, Transpose: 0 });
});

test('a scale that is computed, negative, per head or after a bias', async () => {
  for (const edit of [
    (builder, scores) =>
      builder.addNode('Div', [scores, builder.addNode('Exp', [builder.addInput('temperature', [])])]),
    (builder, scores) => builder.addNode('Mul', [builder.addScalar(-0.5), scores]),
    (builder, scores) => builder.addNode('Mul', [scores, builder.addWeights([2, 1, 1])]),
    (builder, scores) =>
      builder.addNode('Mul', [builder.addNode('Sub', [scores, builder.addWeights([3])]), builder.addScalar(0.3)]),
    (builder, scores) => builder.addNode('Sub', [scores, builder.addWithInts('ReduceMax', scores, [-1])]),
  ])
    await assertFused(makePlainAttention(PLAIN_SHAPES, edit));
});

test('a fully masked row keeps its result', async () => {
  for (const form of Object.keys(maskForms))
    for (const fill of [-1e4, -1e9, LOWEST.float32, -Infinity]) {
      const { output } = await assertFused(makeAttention({ mask: { form, fill, shape: MASK_SHAPE } }));
      assert.equal(Number.isNaN(output[0]), fill === -Infinity);
      assert.notEqual(output[0], 0);
    }
  const mask = { form: 'additive', fill: -Infinity, shape: MASK_SHAPE };
  const { output } = await assertFused(makeAttention({ mask, editProbabilities: addNanGuard }), { IsNaN: 0 });
  assert.equal(output[0], 0);
});

test('two masks whose sum overflows, with and without a clamp', async () => {
  const mask = { form: 'additive', fill: LOWEST.float32, shape: MASK_SHAPE };
  const addPadding = (builder, scores) =>
    builder.addNode('Add', [scores, builder.addConstant([LOWEST.float32, 0, 0], [3])]);
  const addClamp = (builder, scores) =>
    builder.addNode('Max', [addPadding(builder, scores), builder.addScalar(LOWEST.float32)]);
  for (const editScores of [addPadding, addClamp]) await assertFused(makeAttention({ mask, editScores }));
});

test('masks of any broadcast shape', async () => {
  for (const shape of [['keys'], ['sequence', 1], [4, 'sequence', 'keys'], ['batch', 1, 1, 'keys']])
    await assertFused(
      makeAttention({ isCross: true, mask: { form: 'where', fill: LOWEST.float32, shape } }),
      {},
      { sizes: [{ keys: 5 }] },
    );
});

test('operands that broadcast at run time are expanded, unless equal symbols are assumed', async () => {
  const source = makeAttention({ isCross: true });
  const { report } = await assertFused(source, { Expand: 3 }, { sizes: [{}, { batch: 1 }, { context_batch: 1 }] });
  assert.match(report.notes[0].reason, /assume_equal_symbols/);
  const shapes = PLAIN_SHAPES.map((shape) => ['batch', ...shape.slice(1)]);
  await assertFused(makePlainAttention(shapes), { Expand: 0 }, { params: { assume_equal_symbols: true } });
  const addBias = (builder, scores) => builder.addNode('Add', [scores, builder.addInput('bias', [2, 2, 3, 6])]);
  await assertFused(
    makePlainAttention(
      [
        [1, 1, 1, 4],
        [4, 1],
        [6, 5],
      ],
      addBias,
    ),
  );
});

test('grouped heads are not repeated, unless the mask differs between heads', async () => {
  for (const kvHeadCount of [1, 2]) {
    const { report } = await assertFused(makeAttention({ kvHeadCount }), { Expand: 0, Unsqueeze: 0 });
    assert.deepEqual(report.stats.rules, { attention: 1, 'packed-heads': 1 });
  }
  await assertFused(makeAttention({ kvHeadCount: 2, biasShape: [4, 3, 3] }), { Unsqueeze: 2 });
});

// An Attention whose two key and value heads are repeated along `axis`.
function makeRepeatedAttention(axis, attrs) {
  const builder = new GraphBuilder();
  const caches = ['k', 'v'].map((name) =>
    builder.addConcat([builder.addInput(`past_${name}`, [1, 2, 2, 4]), builder.addInput(name, [1, 2, 3, 4])], 2),
  );
  const repeated = caches.map((cache) => {
    const expanded = builder.addWithInts('Expand', builder.addWithInts('Unsqueeze', cache, [axis]), [1, 2, 2, 5, 4]);
    return builder.addWithInts('Reshape', expanded, [1, 4, 5, 4]);
  });
  return builder.buildGraph([
    builder.addNode('Attention', [builder.addInput('q', [1, 4, 3, 4]), ...repeated], attrs),
    ...caches,
  ]);
}

test('an existing Attention absorbs repeated heads and its cache', async () => {
  await assertRewrite(server, 'fuse-attention', makeRepeatedAttention(2), 'Attention');
  await assertRewrite(server, 'fuse-attention', makeRepeatedAttention(2, { is_causal: 1 }), 'Attention Concat Concat');
  await assertSkipped(makeRepeatedAttention(1));
});

test('a KV cache becomes the past and the present of Attention', async () => {
  const mask = { form: 'additive', fill: LOWEST.float32, shape: MASK_SHAPE };
  const sizes = [{}, { past: 4, sequence: 1, keys: 5 }];
  const { report } = await assertFused(
    makeAttention({ hasCache: true, kvHeadCount: 2, mask }),
    {},
    { sizes, params: { assume_equal_symbols: true } },
  );
  assert.equal(report.stats.rules['kv-cache'], 1);
});

test('ranks 2, 3 and 5', async () => {
  for (const batch of [[], [2], [2, 3, 2]]) {
    const shapes = [
      [3, 4],
      [4, 6],
      [6, 5],
    ].map((shape) => [...batch, ...shape]);
    await assertFused(makePlainAttention(shapes));
    for (const shape of [[6], [...batch, 1, 6], [...batch.slice(1), 3, 6]])
      await assertFused(
        makePlainAttention(shapes, (builder, scores) => builder.addNode('Add', [scores, builder.addWeights(shape)])),
      );
  }
  await assertFused(
    makePlainAttention([
      [2, 2, 3, 3, 4],
      [2, 2, 1, 4, 6],
      [2, 2, 1, 6, 5],
    ]),
    { Expand: 0 },
  );
});

test('windowed attention adds its mask in another shape', async () => {
  const addWindowMask = (builder, scores) => {
    const biased = builder.addNode('Add', [scores, builder.addWeights([1, 2, 3, 3])]);
    const windows = builder.addWithInts('Reshape', biased, [-1, 2, 2, 3, 3]);
    return builder.addWithInts(
      'Reshape',
      builder.addNode('Add', [windows, builder.addWeights([1, 2, 1, 3, 3])]),
      [-1, 2, 3, 3],
    );
  };
  await assertFused(
    makePlainAttention(
      PLAIN_SHAPES.map((shape) => [4, ...shape.slice(1)]),
      addWindowMask,
    ),
  );
});

test('merged batch and head axes with computed shapes, before and after simplify', async () => {
  for (const isCross of [false, true])
    for (const firstPass of ['dce', 'simplify']) await assertFused(makeMergedHeadAttention(isCross), {}, { firstPass });
});

const addSoftcap = (builder, scores) =>
  builder.addNode('Mul', [
    builder.addNode('Tanh', [builder.addNode('Div', [scores, builder.addScalar(3)])]),
    builder.addScalar(3),
  ]);

test('a softcap', () => assertFused(makeAttention({ editScores: addSoftcap }), { Tanh: 0 }));

test('float16, with a Softmax in float16 or float32', async () => {
  const mask = { form: 'where', fill: LOWEST.float16, shape: MASK_SHAPE };
  await assertFused(makeAttention({ dtype: 'float16', mask, rotation: { form: 'rotateHalf', width: 8 } }), {
    RotaryEmbedding: 2,
  });
  await assertFused(
    makeAttention({
      dtype: 'float16',
      editScores: (builder, scores) => builder.addCast(scores, 'float32'),
      editProbabilities: (builder, probabilities) => builder.addCast(probabilities, 'float16'),
    }),
  );
});

test('a fully masked row in float16 keeps its scores', async () => {
  for (const fill of [-1e4, LOWEST.float16, -Infinity])
    await assertFused(makeAttention({ dtype: 'float16', mask: { form: 'additive', fill, shape: MASK_SHAPE } }));
  const mask = { form: 'additive', fill: -Infinity, shape: MASK_SHAPE };
  await assertFused(makeAttention({ dtype: 'float16', mask, editProbabilities: addNanGuard }));
});

test('a Shape does not keep the repeated heads alive', async () => {
  const source = makeAttention({ kvHeadCount: 2 });
  const expand = source.nodes.find((node) => node.op === 'Expand');
  const repeated = source.nodes.find((node) => node.inputs[0] === expand.name);
  source.nodes.push(makeNode('shape', 'Shape', [repeated.name]), makeNode('sizes', 'Neg', ['shape']));
  await assertFused({ ...source, outputs: [...source.outputs, 'sizes'] }, { Expand: 0 });
});

test('attention in a branch', async () => {
  const { inputs, nodes, outputs } = makeAttention();
  const branches = [
    makeGraph([], nodes, outputs),
    makeGraph([], [{ name: 'copy', op: 'Tile', inputs: ['x', 'repeats'] }], ['copy']),
  ];
  const repeats = { name: 'repeats', op: 'Const', attrs: { value: { dtype: 'int64', shape: [3], values: [1, 1, 8] } } };
  const source = makeGraph(
    [...inputs, makeTensor('flag', [], 'bool')],
    [repeats, makeIfNode('y', 'flag', ...branches)],
    ['y'],
    { opset: 23 },
  );
  await assertRewrite(server, 'fuse-attention', source, 'Attention If MatMul MatMul MatMul Reshape Reshape Tile');
});

test('an attention that is not fused gets a remark', async () => {
  const addOutput = (source, op) => ({
    ...source,
    outputs: [...source.outputs, source.nodes.find((node) => node.op === op).name],
  });
  const addWeightProduct = (builder, value) => builder.addNode('Mul', [value, builder.addWeights([3])]);
  await assertSkipped(makeAttention({ opset: 18 }), /opset 18: run "convert-opset" first/);
  await assertSkipped(addOutput(makeAttention(), 'Softmax'), /probabilities have another consumer/);
  await assertSkipped(addOutput(makeAttention(), 'Div'), /scores have another consumer/);
  await assertSkipped(makeAttention({ dtype: 'float64' }), /neither float32 nor float16/);
  await assertSkipped(makeAttention({ editProbabilities: addWeightProduct }), /probabilities are modified/);
  await assertSkipped(makeAttention({ editScores: addWeightProduct }), /not a matrix product followed by/);
  await assertSkipped(makeAttention({ editScores: addSoftcap, biasShape: [3] }), /softcap and a mask/);
  await assertSkipped(makeAttention({ mask: { form: 'where', fill: -5, shape: [3] } }), /above -10000/);
  await assertSkipped(makePlainAttention(PLAIN_SHAPES, undefined, 2), /not over the last axis/);
  const addUnboundedBias = (builder, scores) => builder.addNode('Add', [scores, builder.addInput('padding', [3])]);
  await assertSkipped(
    makeAttention({ mask: { form: 'where', fill: -1e4, shape: [3] }, editScores: addUnboundedBias }),
    /may be as large/,
  );
});

test('an operator that legalize excluded is not created', async () => {
  const name = await server.submitGraph(makeAttention());
  await server.runPasses(name, { name: 'legalize', params: { unsupported: ['Attention'] } });
  const [report] = (await server.runPasses(name, 'fuse-attention')).passes;
  assert.equal(report.changed, false);
  assert.match(report.notes[0].reason, /may create Attention, which the target restricts/);
});

test('a kept Softmax stays', async () => {
  const params = { keep: 'Softmax_*' };
  await assertFused(makeAttention(), { Attention: 0, Softmax: 1 }, { params });
});

function makeRotation(form, rotatedWidth, tableShape, shape = ['batch', 2, 'sequence', 8]) {
  const builder = new GraphBuilder();
  const tables = ['cos', 'sin'].map((name) => builder.addInput(name, [...tableShape, rotatedWidth / 2]));
  return builder.buildGraph([addRotation(builder, form, builder.addInput('x', shape), 8, rotatedWidth, tables)]);
}

const ONE_ROTATION = { Attention: 0, RotaryEmbedding: 1, Mul: 0, Neg: 0 };

test('full and partial rotations in each form', async () => {
  for (const form of Object.keys(rotationForms))
    for (const width of [4, 8])
      await assertFused(makeRotation(form, width, [2, 1, 3], [2, 2, 3, 8]), { ...ONE_ROTATION, Concat: 0, Slice: 0 });
});

test('rotations in other layouts, and with tables that broadcast', async () => {
  await assertFused(makeRotation('rotateHalf', 8, ['sequence']), ONE_ROTATION);
  await assertFused(makeRotation('rotateHalf', 8, ['context_batch', 1, 'sequence']), ONE_ROTATION, {
    sizes: [{ batch: 1 }, { context_batch: 1 }],
  });
  await assertFused(makeRotation('complexPairs', 8, [1, 3, 1], [2, 3, 4, 8]), ONE_ROTATION);
  await assertFused(makeRotation('separateHalves', 8, [3], [2, 3, 8]), ONE_ROTATION);
});

// x·cos + concat(editHalf(x[4:]), x[:4])·sin, with tables of the full width from `addTable`.
function makeFullTableRotation(addTable, op = 'Neg') {
  const builder = new GraphBuilder();
  const x = builder.addInput('x', [1, 2, 3, 8]);
  const rotated = builder.addConcat([builder.addNode(op, [builder.addSlice(x, 4, 8)]), builder.addSlice(x, 0, 4)]);
  const products = [
    [x, 'Cos'],
    [rotated, 'Sin'],
  ].map(([value, name]) => builder.addNode('Mul', [value, addTable(builder, name)]));
  return builder.buildGraph([builder.addNode('Add', products)]);
}

test('a table of the full width must provably have equal halves', async () => {
  const addGatheredTable = (period) => (builder, name) => {
    const values = Array.from({ length: 32 }, (_, i) => Math[name.toLowerCase()]((i >> 3) * (1 + (i % period))));
    return builder.addNode('Gather', [builder.addConstant(values, [4, 8]), builder.addInput(name, [3], 'int64')]);
  };
  const addComputedTable = (builder, name) => {
    const angles = builder.addInput(name, [3, 4]);
    return builder.addNode('Mul', [
      builder.addNode(name, [builder.addConcat([angles, angles])]),
      builder.addScalar(1.5),
    ]);
  };
  await assertFused(makeFullTableRotation(addGatheredTable(4)), ONE_ROTATION);
  await assertFused(makeFullTableRotation(addComputedTable), { ...ONE_ROTATION, Mul: 2 });
  const reason = /do not provably have the same cosine and sine/;
  await assertSkipped(makeFullTableRotation(addGatheredTable(8)), reason);
  await assertSkipped(
    makeFullTableRotation((builder, name) => builder.addInput(name, [3, 8])),
    reason,
  );
  await assertSkipped(makeFullTableRotation(addComputedTable, 'Identity'), reason);
  await assertSkipped(makeFullTableRotation(addComputedTable, 'Abs'));
  await assertSkipped(makeRotation('rotateHalf', 8, [2, 2, 3], [2, 2, 3, 8]), /may differ between heads/);
});

function createRandomOptions(random) {
  const pickShape = () =>
    random.pickItem([MASK_SHAPE, ['batch', 1, 1, 'keys'], ['sequence', 'keys'], [1, 4, 'sequence', 'keys']]);
  const isCross = random.nextBoolean(0.2);
  const biasShape = random.nextBoolean(0.3) && pickShape();
  const fill = random.pickItem(biasShape ? [LOWEST.float32, -Infinity] : [-1e4, -1e9, LOWEST.float32, -Infinity]);
  return {
    isCross,
    biasShape,
    opset: random.pickItem([23, 24]),
    kvHeadCount: random.pickItem([1, 2, 4]),
    isPacked: random.nextBoolean(0.5),
    usesEinsum: random.nextBoolean(0.2),
    hasCache: !isCross && random.nextBoolean(0.5),
    scaleAt: ['query', 'key', 'scores'].filter(() => random.nextBoolean(0.5)),
    mask: random.nextBoolean(0.8) && { form: random.pickItem(Object.keys(maskForms)), fill, shape: pickShape() },
    rotation: !isCross &&
      random.nextBoolean(0.6) && {
        form: random.pickItem(Object.keys(rotationForms)),
        width: random.pickItem([4, 6, 8]),
      },
    editProbabilities: random.nextBoolean(0.3) ? addNanGuard : undefined,
  };
}

test('random layers are fused and keep their outputs', async () => {
  for (let seed = 1; seed <= 40; seed++) {
    const random = new Random(seed * 7919);
    const options = createRandomOptions(random);
    const sizes = [1, 4].map((sequence) => {
      const past = options.hasCache ? random.nextInteger(0, 3) : 0;
      return { sequence, past, keys: options.isCross ? 5 : past + sequence };
    });
    const params = { assume_equal_symbols: random.nextBoolean(0.5) };
    await assertFused(makeAttention(options), { RotaryEmbedding: options.rotation ? 2 : 0 }, { sizes, params }).catch(
      (cause) => {
        throw new Error(`seed ${seed}: ${JSON.stringify(options)}: ${cause.message}`, { cause });
      },
    );
  }
});
