// partition with "devices", and its export as ranks. PASSBOOK_SEEDS=5000 runs more random graphs.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { makeGraph, makeNode, makeScalar, makeTensor, makeWeights, Random } from '../support/graphs.mjs';
import { createControlFlowGraph } from '../support/random-flow.mjs';
import { createRandomGraph, listSeeds } from '../support/random-graph.mjs';
import { assertStageOutputs, listCommunications } from '../support/rank-files.mjs';
import { assertSameBehaviour, createFeed } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const makeStagePass = (params) => ({ name: 'partition', params });
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const listOperators = ({ model }) =>
  model.graph.node.filter(({ output }) => output[0] !== 'passbook/done').map(({ opType }) => opType);

async function assertStages(source, params, sizes) {
  const name = await server.submitGraph(source);
  const [{ stats }] = (await server.runPasses(name, makeStagePass(params))).passes;
  const ranks = await assertStageOutputs(server, name, createFeed(source, sizes));
  assert.equal(ranks.length, params.devices);
  return { name, stats, ranks };
}

// h0 is the input, and layer i multiplies it from widths[i] to widths[i + 1] columns.
function makeChain(widths) {
  const nodes = widths
    .slice(1)
    .flatMap((width, i) => [
      makeWeights(`w${i}`, [widths[i], width]),
      makeNode(`h${i + 1}`, 'MatMul', [`h${i}`, `w${i}`]),
    ]);
  return makeGraph([makeTensor('h0', ['n', widths[0]])], nodes, [`h${widths.length - 1}`]);
}

function findMinimalLargestCost(costs, stageCount) {
  if (stageCount === 1) return sum(costs);
  const candidates = costs
    .slice(stageCount - 1)
    .map((_, i) => Math.max(sum(costs.slice(0, i + 1)), findMinimalLargestCost(costs.slice(i + 1), stageCount - 1)));
  return Math.min(...candidates);
}

test('the largest stage of a random chain is as small as an exhaustive search finds', async () => {
  for (const seed of listSeeds(12)) {
    const random = new Random(seed);
    const widths = Array.from({ length: random.nextInteger(6, 10) }, () => random.nextInteger(1, 9));
    const devices = random.nextInteger(2, 5);
    const costs = widths.slice(1).map((width, i) => 4 * width * widths[i]);
    const { stats } = await assertStages(makeChain(widths), { devices });
    assert.equal(Math.max(...stats.stage_weight_bytes), findMinimalLargestCost(costs, devices), `seed ${seed}`);
    assert.equal(sum(stats.stage_weight_bytes), sum(costs));
  }
});

test('"balance" chooses between weights and FLOPs', async () => {
  // The first two products have many rows, and the last two have large weights.
  const nodes = [
    ...[
      [4, 4],
      [4, 4],
      [4, 32],
      [32, 4],
    ].map((shape, i) => makeWeights(`w${i}`, shape)),
    makeNode('a', 'MatMul', ['x', 'w0']),
    makeNode('b', 'MatMul', ['a', 'w1']),
    makeNode('row', 'ReduceMax', ['b'], { axes: [0] }),
    makeNode('c', 'MatMul', ['row', 'w2']),
    makeNode('y', 'MatMul', ['c', 'w3']),
  ];
  const source = makeGraph([makeTensor('x', [500, 4])], nodes, ['y'], { opset: 17 });
  assert.deepEqual((await assertStages(source, { devices: 2 })).stats.stage_weight_bytes, [640, 512]);
  const { stats } = await assertStages(source, { devices: 2, balance: 'flops' });
  assert.deepEqual([stats.stage_weight_bytes, stats.stage_flops[0]], [[64, 1088], 16000]);
});

test('among equal divisions, the cut is at the smallest tensor', async () => {
  const nodes = [
    makeWeights('w0', [4, 16]),
    makeWeights('w1', [16, 4]),
    makeNode('wide', 'MatMul', ['x', 'w0']),
    makeNode('narrow', 'ReduceMax', ['wide'], { axes: [0] }),
    makeNode('repeated', 'Concat', ['narrow', 'narrow'], { axis: 0 }),
    makeNode('y', 'MatMul', ['repeated', 'w1']),
  ];
  const { ranks } = await assertStages(makeGraph([makeTensor('x', [8, 4])], nodes, ['y'], { opset: 17 }), {
    devices: 2,
  });
  assert.deepEqual(
    listCommunications(ranks[0]).map(({ input }) => input[0]),
    ['narrow'],
  );
});

test('a tied weight is in both stages that use it, and is never sent', async () => {
  const nodes = [
    makeWeights('table', [8, 4]),
    makeWeights('w', [4, 4]),
    makeNode('scaled', 'Neg', ['table']),
    makeNode('transposed', 'Transpose', ['scaled']),
    makeNode('embedded', 'Gather', ['scaled', 'ids']),
    makeNode('hidden', 'MatMul', ['embedded', 'w']),
    makeNode('logits', 'MatMul', ['hidden', 'transposed']),
  ];
  const { stats, ranks } = await assertStages(makeGraph([makeTensor('ids', ['n'], 'int64')], nodes, ['logits']), {
    devices: 3,
  });
  assert.deepEqual(stats.stage_weight_bytes, [128, 64, 128]);
  assert.deepEqual(ranks.map(listOperators), [
    ['Neg', 'Gather', 'Send'],
    ['Recv', 'MatMul', 'Send'],
    ['Neg', 'Transpose', 'Recv', 'MatMul'],
  ]);
});

test('a cache goes to one stage, which sends its shape to an earlier one and returns its update', async () => {
  const makeLayer = (i) => [
    makeWeights(`w${i}`, [4, 4]),
    makeNode(`key${i}`, 'MatMul', [`h${i}`, `w${i}`]),
    makeNode(`keys${i}`, 'Concat', [`past${i}`, `key${i}`], { axis: 0 }),
    makeNode(`top${i}`, 'ReduceMax', [`keys${i}`], { axes: [0] }),
    makeNode(`h${i + 1}`, 'Add', [`top${i}`, `key${i}`]),
  ];
  const layers = [0, 1, 2];
  const nodes = [
    makeNode('length', 'Size', ['past2']),
    makeNode('offset', 'Cast', ['length'], { to: 1 }),
    makeNode('h0', 'Div', ['x', 'offset']),
    ...layers.flatMap(makeLayer),
    ...layers.map((i) => makeNode(`present${i}`, 'Identity', [`keys${i}`])),
  ];
  const inputs = [
    makeTensor('x', [1, 4]),
    ...layers.map((i) => makeTensor(`past${i}`, ['p', 4])),
    makeTensor('unused', [1]),
  ];
  const source = makeGraph(inputs, nodes, ['h3', ...layers.map((i) => `present${i}`)], { opset: 17 });
  const { ranks } = await assertStages(source, { devices: 3 });
  assert.deepEqual(
    ranks.map(({ inputs, outputs }) => [...inputs, ...outputs].join(' ')),
    ['x past0 unused present0', 'past1 present1', 'past2 h3 present2'],
  );
  assert.deepEqual(
    listCommunications(ranks[2])
      .map(({ opType }) => opType)
      .slice(0, 2),
    ['Send', 'Recv'],
  );
});

test('a packed cache is unpacked in one stage, but an input that several stages compute on goes to each', async () => {
  const nodes = [
    ...[0, 1].flatMap((i) => [
      makeScalar(`index${i}`, i, 'int64'),
      makeWeights(`w${i}`, [4, 4]),
      makeNode(`half${i}`, 'Gather', ['past', `index${i}`]),
      makeNode(`sum${i}`, 'Sum', [`h${i}`, `half${i}`, 'mask']),
      makeNode(`product${i}`, 'MatMul', [`sum${i}`, `w${i}`]),
      makeNode(`h${i + 1}`, 'Sum', [`product${i}`, `half${i}`, 'mask']),
    ]),
  ];
  const inputs = [makeTensor('h0', ['n', 4]), makeTensor('past', [2, 4]), makeTensor('mask', ['n', 4])];
  const { ranks } = await assertStages(makeGraph(inputs, nodes, ['h2']), { devices: 2 });
  assert.deepEqual(
    ranks.map((rank) => rank.inputs),
    [['h0', 'past', 'mask'], ['mask']],
  );
  assert.deepEqual(
    ranks.map((rank) => rank.outputs),
    [['passbook/done'], ['h2']],
  );
});

test('no stage starts where a sequence is live', async () => {
  const nodes = [
    makeWeights('w0', [4, 4]),
    makeWeights('w1', [4, 4]),
    makeScalar('first', 0, 'int64'),
    makeNode('list', 'SequenceConstruct', ['x']),
    makeNode('item', 'SequenceAt', ['list', 'first']),
    makeNode('a', 'MatMul', ['item', 'w0']),
    makeNode('b', 'MatMul', ['a', 'w1']),
    makeNode('longer', 'SequenceInsert', ['list', 'b']),
    makeNode('joined', 'ConcatFromSequence', ['longer'], { axis: 0 }),
    makeNode('y', 'Relu', ['joined']),
  ];
  const { ranks } = await assertStages(makeGraph([makeTensor('x', [2, 4])], nodes, ['y']), { devices: 2 });
  assert.deepEqual(listOperators(ranks[1]), ['Recv', 'Relu']);
});

test('a graph without weights gets stages with equal numbers of nodes', async () => {
  const nodes = [0, 1, 2, 3, 4, 5].map((i) => makeNode(`h${i + 1}`, 'Sin', [`h${i}`]));
  const { ranks } = await assertStages(makeGraph([makeTensor('h0', [2])], nodes, ['h6']), { devices: 3 });
  assert.deepEqual(
    ranks.map((rank) => listOperators(rank).filter((op) => op === 'Sin').length),
    [2, 2, 2],
  );
});

test('stages can be made again, are merged by merge-ranks, and have a blame', async () => {
  const source = makeChain([4, 4, 4, 4, 4]);
  const { name } = await assertStages(source, { devices: 4 });
  const { changes, sources } = await server.requestJson('GET', `/v1/graphs/${name}/blame?node=h3`);
  assert.deepEqual(
    [changes.at(-1).pass, changes.at(-1).rule, sources.map((node) => node.name)],
    ['partition', 'stage', ['h3']],
  );
  await server.runPasses(name, makeStagePass({ devices: 2 }));
  assert.equal((await assertStageOutputs(server, name, createFeed(source))).length, 2);
  await server.runPasses(name, 'merge-ranks');
  assert.equal(await server.listOperators(name), 'MatMul MatMul MatMul MatMul');
  await assertSameBehaviour(server, name, [createFeed(source)]);
});

test('invalid parameters, and graphs that cannot be divided, are rejected', async () => {
  const name = await server.submitGraph(makeChain([4, 4, 4]));
  const assertRejected = (status, message, params) =>
    server.assertError(status, message, 'POST', `/v1/graphs/${name}/passes`, { passes: [makeStagePass(params)] });
  await assertRejected(422, /"devices" is 3, but the graph divides into at most 2 stage/, { devices: 3 });
  await assertRejected(400, /devices/, { devices: 1 });
  await assertRejected(400, /"balance" requires parameter "devices"/, { balance: 'flops' });
  await assertRejected(400, /speed/, { devices: 2, balance: 'speed' });
  await assertRejected(400, /cannot be combined with "limits"/, { devices: 2, limits: { nodes: 1 } });
  await assertRejected(400, /cannot be combined with "min_nodes"/, { devices: 2, min_nodes: 2 });
  await server.runPasses(name, 'shard');
  await assertRejected(422, /requires a graph that is not sharded/, { devices: 2 });
});

test('random graphs, with branches and loops, keep their outputs as stages', async () => {
  for (const seed of listSeeds(10)) {
    for (const source of [createRandomGraph(seed), createControlFlowGraph(seed, { asOnnx: true })])
      await assertStages(source, { devices: 2 + (seed % 4), balance: seed % 3 ? 'weight_bytes' : 'flops' }).catch(
        (error) => assert.fail(`seed ${seed}: ${error.message}`),
      );
  }
});
