import assert from 'node:assert/strict';
import { test } from 'node:test';
import { encodeOm, encodeText, makeGeAttributes, makeGeModel, makeGeOp } from '../support/graphengine.mjs';
import { createResNet, makeIntList, NetworkBuilder } from '../support/graphengine-networks.mjs';
import { translateToOnnx } from '../support/graphengine-onnx.mjs';
import { Random } from '../support/graphs.mjs';
import { assertPassError, findKernel, findKernels, isReachable, Planner } from '../support/plans.mjs';
import { listSeeds } from '../support/random-graph.mjs';
import { assertSameOutputs, createFeed, runModel } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';
import { listCollectives, makeShardPass } from '../support/sharding.mjs';

const server = startSharedServer();
const planner = new Planner(server);
const submitModel = (model) => server.submitGraph(encodeText(model));
const getSummary = (name) => server.requestJson('GET', `/v1/graphs/${name}`);
const exportJson = async (name, version) => JSON.parse(await server.exportGraph(name, 'json', version));
const joinNotes = (report) => JSON.stringify(report.notes ?? []);
const matrixFields = { layout: 'ND', originFormat: 'ND' };
const fusionMark = { _is_compiled_fusion_op: { b: true } };

// Runs a version through its equivalent ONNX graph.
async function computeOutputs(name, version) {
  const graph = translateToOnnx(await exportJson(name, version));
  const inputs = [...graph.inputs, ...graph.nodes.filter(({ op }) => op === 'Data').map(({ outputs }) => outputs[0])];
  const [outputs] = await runModel(await server.exportGraph(await server.submitGraph(graph)), createFeed({ inputs }));
  return outputs;
}

// Resolves to the graph's name and the passes' reports.
async function assertOutputsKept(model, ...passes) {
  const name = await submitModel(model);
  const { passes: reports } = await server.runPasses(name, ...passes);
  assertSameOutputs(await computeOutputs(name), await computeOutputs(name, 1));
  return { name, reports };
}

const variants = {
  NCHW: { layout: 'NCHW' },
  NHWC: { layout: 'NHWC' },
  'NC1HWC0 from NCHW': { layout: 'NC1HWC0' },
  'NC1HWC0 from NHWC': { layout: 'NC1HWC0', originFormat: 'NHWC' },
  'a quantised NCHW partition': { layout: 'NCHW', isQuantised: true, isPartition: true },
  'a quantised NC1HWC0 partition': { layout: 'NC1HWC0', isQuantised: true, isPartition: true },
};
const smallSizes = { size: 38, width: 5, blocks: [1, 1], classes: 6 };

for (const [title, variant] of Object.entries(variants)) {
  test(`${title}: sharding and fusing keep the outputs of a residual network`, async () => {
    for (const [cut, devices, batch] of [
      ['H', 2, 1],
      ['N', 2, 3],
    ]) {
      const model = createResNet({ ...smallSizes, ...variant, batch });
      const { reports } = await assertOutputsKept(model, makeShardPass({ cut, devices }), 'merge-ranks');
      assert.ok(reports[0].stats.flops_per_device < 0.7 * reports[0].stats.flops_total);
      // Only the global pool needs the whole height.
      assert.deepEqual(
        (reports[0].notes ?? []).map((note) => note.name ?? note.node),
        cut === 'H' ? ['pool5'] : [],
      );
    }
    const { reports } = await assertOutputsKept(createResNet({ ...smallSizes, ...variant }), 'fuse', 'unfold');
    assert.deepEqual([reports[0].stats.fused_graphs, reports[0].stats.kernels, reports[1].stats.unfolded], [2, 4, 2]);
  });
}

const withAipp = { layout: 'NC1HWC0', hasAipp: true };
for (const [title, variant] of Object.entries({ ...variants, 'NC1HWC0_C04 with Aipp': withAipp })) {
  test(`${title}: ResNet-50 without weights has costs, shards by height and is planned`, async () => {
    const weights = variant.isPartition ? 'placeholders' : 'types';
    const name = await submitModel(createResNet({ ...variant, weights, dtype: 'DT_FLOAT16' }));
    const summary = await getSummary(name);
    // The convolutions and the classifier have 3.858e9 multiply-adds and 25.5e6 weights.
    assert.ok(summary.flops > 7.716e9 && summary.flops < 7.82e9, `${summary.flops} FLOPs`);
    assert.ok(summary.parameters > 25.5e6 && summary.parameters < 25.8e6, `${summary.parameters} parameters`);
    assert.equal(summary.flops_unknown_nodes, 0);
    const passes = [makeShardPass({ cut: 'H' }), 'fuse', 'unfold', 'assign-streams', 'lower', 'schedule', 'check-plan'];
    const [shard, fuse, , , lower] = (await server.runPasses(name, ...passes)).passes;
    assert.ok(shard.stats.flops_per_device < 0.6 * shard.stats.flops_total);
    assert.equal(fuse.stats.fused_graphs, 16);
    assert.ok(lower.stats.weight_bytes >= 25.5e6);
  });
}

test('halos are right for random windows, layouts and device counts', async () => {
  for (const seed of listSeeds(12)) {
    const random = new Random(seed);
    const pickPair = (max) => [random.nextInteger(1, max), random.nextInteger(1, max)];
    const layout = random.pickItem(['NCHW', 'NHWC', 'NC1HWC0']);
    const builder = new NetworkBuilder({ layout, isQuantised: random.nextBoolean(0.3) });
    let x = builder.addTransData('to', builder.addInput('x', [1, 3, random.nextInteger(40, 50), 30]), layout);
    const kernel = pickPair(4);
    const pads = [0, 0, 1, 1].map((axis) => random.nextInteger(0, kernel[axis] - 1));
    const window = { kernel, pads, strides: pickPair(3), dilations: pickPair(2), isDepthwise: random.nextBoolean(0.3) };
    x = builder.addPooling('pool', builder.addConv('conv', x, 3, window), {
      mode: random.nextInteger(0, 1),
      window: random.nextInteger(2, 3),
      stride: random.nextInteger(1, 2),
      pad: random.nextInteger(0, 1),
      roundsUp: random.nextBoolean(0.5),
    });
    const shard = makeShardPass({ cut: 'H', devices: random.nextInteger(2, 4) });
    const { reports } = await assertOutputsKept(builder.finishModel(x), shard, 'fuse', 'merge-ranks');
    assert.equal(joinNotes(reports[0]), '[]', `seed ${seed}`);
  }
});

function createFractalProduct(rowCount) {
  const builder = new NetworkBuilder();
  const x = builder.addTransData('to', builder.addInput('x', [rowCount, 20], matrixFields), 'FRACTAL_NZ');
  const product = builder.addOp(
    'product',
    'MatMulV2',
    [x, builder.addWeight('w', [20, 7])],
    {},
    { sizes: [rowCount, 7] },
  );
  return builder.finishModel(builder.addTransData('from', builder.addOp('relu', 'Relu', [product]), 'ND'));
}

test('FRACTAL_NZ is sharded only on whole tiles', async () => {
  const { reports } = await assertOutputsKept(createFractalProduct(48), makeShardPass({ cut: 'N' }), 'merge-ranks');
  const { split_nodes, flops_per_device, flops_total } = reports[0].stats;
  assert.deepEqual([split_nodes, 3 * flops_per_device], [4, 2 * flops_total]);
  const name = await submitModel(createFractalProduct(40));
  const [report] = (await server.runPasses(name, makeShardPass({ cut: 'N' }))).passes;
  assert.equal(report.stats.split_nodes, 2);
  assert.match(joinNotes(report), /from.*gathers/);
});

test('the batch is followed through Transpose, Concat and a reduction, and gathered where it is reduced', async () => {
  const builder = new NetworkBuilder();
  const x = builder.addInput('x', [4, 4, 3], matrixFields);
  const moved = builder.addOp('moved', 'TransposeD', [x], { perm: makeIntList([2, 1, 0]) }, { sizes: [3, 4, 4] });
  const joined = builder.addOp('joined', 'ConcatD', [moved, moved], { concat_dim: { i: 0 } }, { sizes: [6, 4, 4] });
  const mean = builder.addOp('mean', 'ReduceMeanD', [joined], { axes: makeIntList([1]) }, { sizes: [6, 4] });
  const total = builder.addOp('total', 'ReduceMeanD', [mean], { axes: makeIntList([1]) }, { sizes: [6] });
  const { reports } = await assertOutputsKept(builder.finishModel(total), makeShardPass({ cut: 'N' }), 'merge-ranks');
  assert.equal(reports[0].stats.split_nodes, 3);
  assert.match(joinNotes(reports[0]), /total.*gathers/);
});

// Relu, then the operator under test, then Relu and a convolution.
function createChain(type, attrs) {
  const builder = new NetworkBuilder();
  const x = builder.addOp('first', 'Relu', [builder.addInput('x', [2, 3, 8, 8])]);
  const y = builder.addOp('last', 'Relu', [builder.addOp('middle', type, [x], attrs)]);
  return builder.finishModel(builder.addConv('conv', y, 4, {}));
}

test('an operator that buffer fusion made is not taken for its first member', async () => {
  const [plain, fused] = [await submitModel(createChain('Abs')), await submitModel(createChain('Abs', fusionMark))];
  assert.deepEqual(
    [(await getSummary(plain)).flops_unknown_nodes, (await getSummary(fused)).flops_unknown_nodes],
    [0, 1],
  );
  assert.equal((await server.runPasses(plain, 'fuse')).passes[0].stats.kernels, 3);
  const [fuse, shard] = (await server.runPasses(fused, 'fuse', makeShardPass({ cut: 'N' }))).passes;
  assert.equal(fuse.stats.kernels, 0);
  assert.match(joinNotes(fuse), /middle.*buffer fusion/);
  assert.match(joinNotes(shard), /middle.*no sharding rule/);
});

test('an operator with more operands than its type has is unknown, even without the mark of a fusion', async () => {
  const builder = new NetworkBuilder();
  const x = builder.addInput('x', [1, 3, 8, 8]);
  const filter = builder.addWeight('w', [3, 3, 1, 1], { layout: 'NCHW', originFormat: 'NCHW' });
  const model = builder.finishModel(
    builder.addOp('abs', 'Abs', [x, x]),
    builder.addOp('conv', 'Conv2D', [x, filter, x]),
  );
  const { flops, flops_unknown_nodes } = await getSummary(await submitModel(model));
  assert.deepEqual([flops, flops_unknown_nodes], [0, 2]);
});

test('_is_n_batch_split allows sharding a fused operator by batch, but not by height', async () => {
  const model = createChain('Abs', { ...fusionMark, _is_n_batch_split: { b: true } });
  for (const [cut, collectives, splitCount] of [
    ['N', 'AllGather', 4],
    ['H', 'AllGather AllGather', 2],
  ]) {
    const name = await submitModel(model);
    const [report] = (await server.runPasses(name, makeShardPass({ cut }))).passes;
    assert.deepEqual([await listCollectives(server, name), report.stats.split_nodes], [collectives, splitCount]);
  }
});

test('an unknown operator has an unknown cost, gets whole inputs and is planned', async () => {
  const { plan, reports } = await planner.createPlan(encodeText(createChain('Novelty')), {
    first: [makeShardPass({ cut: 'H' })],
  });
  assert.equal(reports.shard.stats.flops_unknown_nodes, 1);
  assert.match(joinNotes(reports.shard), /middle.*no sharding rule/);
  assert.equal(plan.buffers.find(({ tensor }) => tensor === 'middle:0').bytes, 2 * 3 * 8 * 8 * 4);
});

test('a convolution whose attributes contradict its shapes is not sharded by height', async () => {
  const model = createChain('Abs');
  model.graph[0].op.find(({ name }) => name === 'conv').attr = makeGeAttributes({ strides: makeIntList([1, 1, 2, 2]) });
  const [report] = (await server.runPasses(await submitModel(model), makeShardPass({ cut: 'H' }))).passes;
  assert.match(joinNotes(report), /conv.*gathers/);
});

test('a convolution with SAME padding and no pads gets explicit ones', async () => {
  const builder = new NetworkBuilder({ layout: 'NHWC' });
  const window = { kernel: [3, 3], strides: [2, 2], pads: [0, 1, 0, 1] };
  const model = builder.finishModel(builder.addConv('conv', builder.addInput('x', [1, 2, 8, 8]), 2, window));
  const expected = await computeOutputs(await submitModel(model));
  const conv = model.graph[0].op.find(({ name }) => name === 'conv');
  conv.attr = [...conv.attr.filter(({ key }) => key !== 'pads'), ...makeGeAttributes({ padding: { s: 'SAME' } })];
  const name = await submitModel(model);
  await server.runPasses(name, makeShardPass({ cut: 'H' }), 'merge-ranks');
  assertSameOutputs(await computeOutputs(name), expected);
});

test('an edge between two layouts is not taken for a Reshape', async () => {
  const builder = new NetworkBuilder();
  const first = builder.addOp('first', 'Relu', [builder.addInput('x', [2, 16, 4, 4])]);
  const name = await submitModel(builder.finishModel(builder.addOp('last', 'Relu', [{ ...first, layout: 'NC1HWC0' }])));
  const [fuse, shard] = (await server.runPasses(name, 'fuse', makeShardPass({ cut: 'N' }))).passes;
  assert.equal(fuse.changed, false);
  assert.match(joinNotes(shard), /last.*gathers/);
});

test('fuse takes each mode of Eltwise, and leaves one with coefficients', async () => {
  for (const [attrs, kernelCount] of [
    [{ mode: { i: 0 } }, 2],
    [{ mode: { i: 2 } }, 2],
    [{ mode: { i: 1 }, coeff: { list: { f: [1, 1] } } }, 2],
    [{ mode: { i: 1 }, coeff: { list: { f: [1, -1] } } }, 0],
  ]) {
    const builder = new NetworkBuilder();
    const inputs = ['a', 'b'].map((name) => builder.addInput(name, [1, 2, 3, 4]));
    const combined = builder.addOp('combined', 'Eltwise', inputs, attrs);
    const model = builder.finishModel(builder.addOp('relu', 'LeakyRelu', [combined], { negative_slope: { f: 0.25 } }));
    const { name, reports } = await assertOutputsKept(model, 'fuse');
    assert.equal(reports[0].stats.kernels, kernelCount);
    assert.equal((await server.runPasses(name, 'fuse')).passes[0].changed, false);
  }
});

test('random numbers are broadcast from the first device', async () => {
  const builder = new NetworkBuilder();
  const x = builder.addInput('x', [4, 3], matrixFields);
  const shape = builder.addWeight('shape', [2], { dtype: 'DT_INT32' });
  const noise = builder.addOp('noise', 'FrameworkOp', [shape], { original_type: { s: 'RandomStandardNormal' } }, x);
  const name = await submitModel(builder.finishModel(builder.addOp('sum', 'Add', [x, noise])));
  await server.runPasses(name, makeShardPass({ cut: 'N' }));
  assert.equal(await listCollectives(server, name), 'AllGather RankBroadcast');
});

test('the imported version keeps PlaceHolder and End, and partition makes them the interface', async () => {
  const name = await submitModel(createResNet({ ...smallSizes, isPartition: true, weights: 'placeholders' }));
  await server.runPasses(name, { name: 'partition', params: { unsupported: ['SoftmaxV2'] } });
  const listOperators = async (version) => (await exportJson(name, version)).nodes.map(({ op }) => op);
  assert.equal((await listOperators(1)).filter((op) => op === 'End').length, 2);
  assert.deepEqual(await listOperators(2), ['Data', 'PartitionedCall', 'SoftmaxV2']);
  assert.equal((await exportJson(name)).outputs.length, 2);
});

test("a constant's control edges move to its users, so they do not split a partition", async () => {
  const model = makeGeModel([
    makeGeOp('x', 'Data'),
    makeGeOp('first', 'Relu', ['x:0']),
    makeGeOp('folded', 'Const', ['first:-1']),
    makeGeOp('second', 'Add', ['x:0', 'folded:0']),
    makeGeOp('output', 'NetOutput', ['first:0', 'second:0']),
  ]);
  const partition = { name: 'partition', params: { unsupported: ['Sigmoid'] } };
  assert.equal((await server.runPasses(await submitModel(model), partition)).passes[0].stats.partitions, 1);
  const { plan } = await planner.createPlan(encodeText(model));
  assert.ok(isReachable(plan, findKernel(plan, 'first'), findKernel(plan, 'second')));
});

test('weights without values stay distinct, and what depends only on them is computed at load', async () => {
  const model = createResNet({ ...smallSizes, weights: 'types', isQuantised: true });
  const { name, plan, reports } = await planner.createPlan(encodeText(model));
  const { weight_bytes } = await server.requestJson('GET', `/v1/graphs/${name}?version=1`);
  assert.deepEqual(
    [reports.lower.stats.weight_bytes, (await getSummary(name)).weight_bytes >= weight_bytes],
    [weight_bytes, true],
  );
  assert.ok(plan.feeds.some((feed) => feed.name === 'weight:conv1_w:0' && feed.stage === 'init'));
  assert.equal(findKernels(plan, 'HostCompute', 'init').length, 18);
  assert.deepEqual(findKernels(plan, 'HostCompute'), []);
});

// Only the event orders "late", on stream 1, after "early", whose stream_id of 0 is omitted.
function createTwoStreamModel(eventPredecessor = 'early') {
  const event = { event_id: { i: 3 } };
  const withoutPorts = { input_desc: [], output_desc: [] };
  return makeGeModel([
    makeGeOp('x', 'Data'),
    makeGeOp('recv', 'Recv', [], event, { ...withoutPorts, stream_id: 1 }),
    makeGeOp('late', 'Abs', ['x:0', 'recv:-1'], {}, { stream_id: 1 }),
    makeGeOp('later', 'Sigmoid', ['late:0'], {}, { stream_id: 1 }),
    makeGeOp('early', 'Relu', ['x:0']),
    makeGeOp('other', 'Neg', ['x:0']),
    makeGeOp('send', 'Send', [`${eventPredecessor}:-1`], event, withoutPorts),
    makeGeOp('output', 'NetOutput', ['early:0', 'later:0', 'other:0']),
  ]);
}

test("lower honours the dump's streams and events", async () => {
  for (const streams of [0, 4]) {
    const { plan } = await planner.createPlan(encodeText(createTwoStreamModel()), { streams });
    const launches = Object.fromEntries(findKernels(plan, 'Launch').map(({ node, stream }) => [node, stream]));
    assert.deepEqual(launches, { early: 0, other: 0, late: 1, later: 1 });
    assert.ok(isReachable(plan, findKernel(plan, 'early'), findKernel(plan, 'late')));
  }
  const { plan } = await planner.createPlan(encodeText(createTwoStreamModel()), { first: ['fuse', 'unfold'] });
  assert.deepEqual(
    findKernels(plan, 'Launch')
      .map(({ stream }) => stream)
      .sort(),
    [0, 0, 1],
  );
  await assertPassError(server, await submitModel(createTwoStreamModel('later')), /Send and Recv .* deadlock/, 'lower');
});

test("lower reports GraphEngine's arena if the file has one", async () => {
  const getArenaBytes = async (model) =>
    (await planner.createPlan(encodeText(model))).reports.lower.stats.graphengine_arena_bytes;
  const model = createChain('Abs');
  assert.equal(await getArenaBytes(model), undefined);
  const middle = model.graph[0].op.find(({ name }) => name === 'middle');
  middle.output_i = [2048];
  middle.output_desc[0].size = 1568;
  assert.equal(await getArenaBytes(model), 3616);
  model.attr = makeGeAttributes({ memory_size: { i: 9000 }, zero_copy_memory_size: { i: 1000 } });
  assert.equal(await getArenaBytes(model), 8000);
});

test('an .om file with several models is refused', async () => {
  const counted = encodeOm(createTwoStreamModel());
  counted.writeUInt32LE(3, 180);
  await server.assertError(422, /holds 3 models/, 'PUT', '/v1/graphs/several', counted);
  const listed = encodeOm(createTwoStreamModel(), { types: [0, 0, 1] });
  await server.assertError(422, /holds 2 models/, 'PUT', '/v1/graphs/several', listed);
});
