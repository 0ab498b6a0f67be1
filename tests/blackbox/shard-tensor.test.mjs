// shard with the cut "tensor": the outputs after merge-ranks, the weights on a device, and the collectives.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import {
  makeGraph,
  makeIfNode,
  makeInt64Vector,
  makeNode,
  makeTensor,
  makeWeights,
  Random,
} from '../support/graphs.mjs';
import { assertSameOutputs, createFeed, ort, runModel } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';
import { makeShardPass } from '../support/sharding.mjs';
import { ModelBuilder, makeDecoder } from '../support/transformers.mjs';

const server = startSharedServer();
const makeTokens = (...tokens) => new ort.Tensor('int64', BigInt64Array.from(tokens, BigInt), [1, tokens.length]);

// Shards `source`, and compares the merged ranks with it. Resolves to the report of shard and the merged model.
async function assertTensorCut(source, params, feed = createFeed(source, { batch: 2 }), tolerance = undefined) {
  const name = await server.submitGraph(source);
  const [report] = (await server.runPasses(name, makeShardPass({ cut: 'tensor', ...params }), 'merge-ranks')).passes;
  const merged = await server.exportGraph(name);
  const [[actual], [expected]] = [
    await runModel(merged, feed),
    await runModel(await server.exportGraph(name, 'onnx', 1), feed),
  ];
  assertSameOutputs(actual, expected, tolerance);
  return { ...report, merged };
}

// The tokens include the first and last rows of the table, and negative indices.
function assertDecoder(options, params, tolerance) {
  const source = makeDecoder(options);
  const rowCount = options.vocabularySize ?? 64;
  const tokens = makeTokens(0, rowCount - 1, -1, -rowCount, rowCount >> 1, Math.floor(rowCount / 3));
  return assertTensorCut(source, params, { ...createFeed(source, { batch: 1, length: 6 }), tokens }, tolerance);
}

async function assertRefusal(source, params, status, message) {
  const name = await server.submitGraph(source);
  await server.assertError(status, message, 'POST', `/v1/graphs/${name}/passes`, { passes: [makeShardPass(params)] });
}

const getWeightFraction = ({ stats }) => stats.weight_bytes_per_device[0] / stats.weight_bytes_total;
// One sum for the embedding, two for the layer, and a gather for the logits.
const megatronCollectives = { AllReduce: 3, AllGather: 1 };

// A weight of shape [8, 24] and one of shape [24, 8], with `addMiddle` between them.
function makeMlp(addMiddle = (b, x) => b.addOp('Relu', [x]), batchSize = 1) {
  const b = new ModelBuilder();
  const hidden = b.addOp('MatMul', [b.addInput('x', [batchSize, 8]), b.addWeights([8, 24], -1, 1, 'up')]);
  b.outputs.push(b.addOp('MatMul', [addMiddle(b, hidden), b.addWeights([24, 8], -1, 1, 'down')]));
  return b.toGraph();
}

const attentionForms = [
  'decomposed',
  'merged',
  'Attention',
  'projectingAttention',
  'MultiHeadAttention',
  'GroupQueryAttention',
];
const groupedForms = ['decomposed', 'Attention', 'GroupQueryAttention'];
const evenCases = [
  ...attentionForms.map((attention) => ({ attention })),
  ...groupedForms.map((attention) => ({ attention, heads: 8, kvHeads: 4, packing: 'split' })),
  { packing: 'slice' },
  ...['transposed', 'gemm', 'einsum', 'qdq', 'int4', 'nbits'].map((format) => ({ format })),
  { format: 'asymmetricNbits', attention: 'GroupQueryAttention', heads: 8, kvHeads: 4, packing: 'split' },
];

for (const options of evenCases) {
  test(`a device has a quarter of the weights and two sums for a layer: ${JSON.stringify(options)}`, async () => {
    const report = await assertDecoder(options, { devices: 4 });
    assert.deepEqual(report.stats.collectives, megatronCollectives);
    assert.ok(getWeightFraction(report) < 0.3, JSON.stringify(report.stats));
    assert.equal('past.key' in report.stats.axes, options.attention !== 'merged');
    assert.equal(report.stats.axes.embedding, 0);
  });
}

for (const attention of groupedForms) {
  test(`devices that share a KV head divide its query heads: ${attention}`, async () => {
    for (const [kvHeads, packing] of [[2], [2, 'slice'], [1]]) {
      const report = await assertDecoder({ attention, heads: 8, kvHeads, packing }, { devices: 4 });
      assert.deepEqual(report.stats.collectives, megatronCollectives);
      assert.ok(getWeightFraction(report) < 0.36, JSON.stringify(report.stats));
    }
  });
}

test('query heads are not divided further if quantisation blocks join two KV heads', async () => {
  const { stats } = await assertDecoder({ heads: 12, kvHeads: 4, format: 'asymmetricNbits' }, { devices: 4 });
  assert.deepEqual(stats.collectives, megatronCollectives);
});

test('random head counts, sizes and device counts give the original outputs', async () => {
  for (let seed = 1; seed <= 20; seed++) {
    const random = new Random(seed * 7919);
    const attention = random.pickItem(attentionForms);
    const kvHeads = random.nextInteger(1, 6);
    const options = {
      attention,
      kvHeads,
      heads: kvHeads * (groupedForms.includes(attention) ? random.nextInteger(1, 3) : 1),
      mlpSize: random.pickItem([6, 34, 48, 80]),
      vocabularySize: random.nextInteger(3, 40),
      format: random.pickItem([
        'float32',
        'gemm',
        'einsum',
        'qdq',
        'int4',
        'nbits',
        'asymmetricNbits',
        'asymmetricNbits',
      ]),
      batchSize: random.pickItem(['batch', 1]),
      packing: random.pickItem([undefined, 'split', 'slice']),
    };
    const devices = random.nextInteger(2, 8);
    await assertDecoder(options, { devices }).catch((error) => {
      throw new Error(`seed ${seed}, ${devices} devices, ${JSON.stringify(options)}: ${error.message}`);
    });
  }
});

test('heads that are merged with a batch of 2 stay on their devices', async () => {
  for (const batchSize of [undefined, 2]) {
    const source = makeDecoder({ attention: 'merged', batchSize, heads: 3 });
    assert.deepEqual((await assertTensorCut(source, { devices: 2 })).stats.collectives, megatronCollectives);
  }
});

test('dynamically quantised products are sharded by column, and keep their caches local', async () => {
  const report = await assertDecoder({ format: 'integer' }, { devices: 4 }, 1e-6);
  assert.ok(getWeightFraction(report) < 0.3, JSON.stringify(report.stats));
  assert.equal(report.stats.axes['past.key'], 1);
});

test('a quantisation block is never divided', async () => {
  const b = new ModelBuilder();
  const hidden = b.addLinear(b.addInput('x', [1, 16]), 16, 16, 'nbits');
  b.outputs.push(b.addLinear(hidden, 16, 16, 'nbits'));
  assert.deepEqual((await assertTensorCut(b.toGraph(), { devices: 2 })).stats.collectives, { AllGather: 2 });
});

test('float16 weights are not widened', async () => {
  const source = makeMlp();
  for (const node of source.nodes) if (node.op === 'Const') node.attrs.value.dtype = 'float16';
  for (const node of source.nodes) node.inputs = node.inputs.map((input) => (input === 'x' ? 'half' : input));
  source.nodes.push(makeNode('half', 'Cast', ['x'], { to: 10 }), makeNode('y', 'Cast', source.outputs, { to: 1 }));
  const { stats } = await assertTensorCut({ ...source, outputs: ['y'] }, { devices: 5 }, undefined, 1e-2);
  assert.deepEqual(stats.weight_bytes_per_device, Array(5).fill(2 * 8 * 5 * 2));
});

test('the word table of EmbedLayerNormalization is sharded by vocabulary', async () => {
  const b = new ModelBuilder();
  const tables = [b.addWeights([5, 8], -1, 1, 'words'), b.addWeights([3, 8]), '', b.addWeights([8]), b.addWeights([8])];
  const tokens = b.addInput('tokens', ['batch', 'length'], 'int32');
  b.outputs.push(b.addOp('ms.EmbedLayerNormalization', [tokens, '', ...tables], {}, 2)[0]);
  const feed = { tokens: new ort.Tensor('int32', Int32Array.of(4, 0, 2, 2, 1, 3), [2, 3]) };
  assert.deepEqual((await assertTensorCut(b.toGraph(), { devices: 2 }, feed)).stats.axes, { words: 0 });
});

test('a token outside the vocabulary is still an error', async () => {
  const { merged } = await assertDecoder({}, { devices: 2 });
  for (const token of [64, -65]) {
    const feed = { ...createFeed(makeDecoder(), { batch: 1, length: 1 }), tokens: makeTokens(token) };
    await assert.rejects(runModel(merged, feed), /out of data bounds/);
  }
});

test('an operator that needs the whole axis gathers it, and a note names the operator', async () => {
  const report = await assertTensorCut(
    makeMlp((b, x) => b.addOp('Softmax', [x])),
    { devices: 5 },
  );
  assert.deepEqual(report.stats.collectives, { AllGather: 2 });
  assert.match(report.notes[0].reason, /gathers "t1", which is tiled on axis 1/);
});

test('Shape gives the unsharded size', async () => {
  const addMean = (b, x) => b.addOp('Div', [x, b.addOp('CastLike', [b.addOp('Shape', [x], { start: 1 }), x])]);
  assert.deepEqual((await assertTensorCut(makeMlp(addMean), { devices: 5 })).stats.collectives, { AllReduce: 1 });
});

test('a branch receives the whole tensor', async () => {
  const source = makeMlp((b, x) => {
    const makeBranch = (op) => makeGraph([], [makeNode(op, op, [x])], [op]);
    b.nodes.push(makeIfNode('chosen', b.addInput('condition', [], 'bool'), makeBranch('Relu'), makeBranch('Neg')));
    return b.addOp('Add', [x, 'chosen']);
  });
  const { notes } = await assertTensorCut(source, { devices: 5 });
  assert.ok(notes.some(({ name }) => name === 'chosen'));
});

test('random numbers are broadcast before they are sharded', async () => {
  const addNoise = (b, x) => b.addOp('Add', [x, b.addOp('RandomUniform', [], { shape: [24], high: 1e-9 })]);
  const { stats } = await assertTensorCut({ ...makeMlp(addNoise), opset: 17 }, { devices: 2 });
  assert.deepEqual(stats.collectives, { RankBroadcast: 1, AllReduce: 1 });
});

test('"axes" chooses the axis of a weight, or replicates it', async () => {
  const getStats = async (axes) => (await assertTensorCut(makeMlp(undefined, 2), { cut: 'auto', axes })).stats;
  assert.deepEqual((await getStats({ up: -1 })).axes, { up: 1, down: 0 });
  assert.equal((await getStats({ up: 0 })).axes.up, 0);
  assert.deepEqual((await getStats({ down: 1 })).axes, { up: 1, down: 1 });
  assert.deepEqual((await getStats({ up: null })).replicated, [
    { name: 'up', bytes: 768, reason: 'parameter "axes" replicates it' },
  ]);
  await assertRefusal(makeMlp(), { cut: 'tensor', axes: { upp: 0 } }, 400, /did you mean "up"/);
  await assertRefusal(makeMlp(), { axes: { up: 2 } }, 400, /axis 2 is out of range for rank 2/);
  const scale = makeDecoder().nodes.find(({ op }) => op === 'LayerNormalization').inputs[1];
  await assertRefusal(makeDecoder(), { axes: { [scale]: 0 } }, 422, /cannot be sharded on axis 0/);
});

test('"auto" shards the weights only if the batch cannot be sharded', async () => {
  const getCut = async (batchSize) => (await assertTensorCut(makeMlp(undefined, batchSize), { cut: 'auto' })).stats.cut;
  assert.deepEqual([await getCut(1), await getCut(2), await getCut('batch')], ['tensor', 'N', 'N']);
});

test('"memory_bytes" chooses the fewest devices that fit', async () => {
  // A column of "up" and a row of "down" have 64 bytes together.
  for (const [memoryBytes, devices] of [
    [1e6, 2],
    [12 * 64, 2],
    [12 * 64 - 1, 3],
    [5 * 64, 5],
    [64, 24],
  ]) {
    const { stats } = await assertTensorCut(makeMlp(), { cut: 'auto', memory_bytes: memoryBytes });
    assert.equal(stats.devices, devices);
    assert.ok(stats.weight_bytes_per_device.every((bytes) => bytes <= memoryBytes));
  }
  await assertRefusal(makeMlp(), { memory_bytes: 63 }, 422, /"memory_bytes" is 63, but .* would hold 64 bytes/);
  await assertRefusal(makeMlp(), { cut: 'N', memory_bytes: 999 }, 400, /needs the cut "tensor"/);
});

test('a graph without a shardable weight is refused with the reason', async () => {
  const b = new ModelBuilder();
  b.outputs.push(b.addOp('Relu', [b.addInput('x', [1, 16])]));
  await assertRefusal(b.toGraph(), { cut: 'tensor' }, 422, /no weight that can be sharded; the graph has no other/);
  b.nodes.push(makeWeights('bias', [16]));
  b.outputs.push(b.addOp('Add', ['x', 'bias']));
  await assertRefusal(
    b.toGraph(),
    {},
    422,
    /has the size 1 on axis 0.*"bias" \(64 bytes\): it applies to a replicated/,
  );
});

test('a head count that depends on two sizes with one symbol is checked in each run, and only then', async () => {
  const makeSource = (sizeSource) =>
    makeGraph(
      [makeTensor('x', ['batch', 8]), makeTensor('other', ['batch'])],
      [
        makeWeights('up', [8, 24]),
        makeWeights('down', [24, 8]),
        makeInt64Vector('head_shape', [-1, 6]),
        makeInt64Vector('flat_shape', [-1, 24]),
        makeNode('batch', 'Shape', [sizeSource], { end: 1 }),
        makeNode('target', 'Concat', ['batch', 'head_shape'], { axis: 0 }),
        makeNode('hidden', 'MatMul', ['x', 'up']),
        makeNode('heads', 'Reshape', ['hidden', 'target'], { allowzero: 1 }),
        makeNode('weights', 'Softmax', ['heads']),
        makeNode('flat', 'Reshape', ['weights', 'flat_shape']),
        makeNode('y', 'MatMul', ['flat', 'down']),
      ],
      ['y'],
    );
  const [dependent, independent] = [makeSource('other'), makeSource('x')];
  const unequalFeed = { ...createFeed(dependent, { batch: 2 }), other: createFeed(dependent, { batch: 1 }).other };
  const { merged, stats } = await assertTensorCut(dependent, {});
  assert.deepEqual(stats.collectives, { AllReduce: 1 });
  await assert.rejects(runModel(merged, unequalFeed), /input_sizes_with_one_symbol_must_be_equal/);
  await assertTensorCut(independent, {}, unequalFeed);
});
