// The format "ranks" for sharded graphs, and compare on them. stages.test.mjs covers pipeline stages.
import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import {
  makeGraph,
  makeIfNode,
  makeInt64Vector,
  makeLiteral,
  makeNode,
  makeScalar,
  makeTensor,
  makeWeights,
} from '../support/graphs.mjs';
import { executeGraph, mpiSkipReason } from '../support/mpi.mjs';
import { getTensorPayload } from '../support/onnx.mjs';
import { makeOptimumDecoder } from '../support/optimum-decoder.mjs';
import { getAttribute, listCommunications, readRanks } from '../support/rank-files.mjs';
import { assertSameOutputs, createFeed, runModel } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';
import { makeShardPass } from '../support/sharding.mjs';
import { runtimeSkipReason } from '../support/tools.mjs';

const server = startSharedServer();
const needsMpi = { skip: mpiSkipReason || runtimeSkipReason };

async function submitSharded(source, params, ...laterPasses) {
  const name = await server.submitGraph(source);
  await server.runPasses(name, makeShardPass(params), ...laterPasses);
  return name;
}

// Runs the ranks under mpirun, and compares their outputs with those of version 1.
async function assertRankOutputs(name, feed) {
  const [expected] = await runModel(await server.exportGraph(name, 'onnx', 1), feed);
  assertSameOutputs(executeGraph(server, name, feed), expected);
}

// A graph for two devices that is sharded by hand. `makeSlice` takes entry d of `starts` and `stops` on device d.
const markDeviceId = {
  name: 'edit',
  params: { steps: [{ do: 'set_attr', select: 'device_id', marks: { devices: 2 } }] },
};
const deviceIndex = [makeInt64Vector('one', [1]), makeNode('index', 'Reshape', ['device_id', 'one'])];
const makeSlice = (name, operand, axis, starts, stops) => [
  makeInt64Vector(`${name}.starts`, starts),
  makeInt64Vector(`${name}.stops`, stops),
  makeInt64Vector(`${name}.axes`, [axis]),
  makeNode(`${name}.start`, 'Gather', [`${name}.starts`, 'index']),
  makeNode(`${name}.stop`, 'Gather', [`${name}.stops`, 'index']),
  makeNode(name, 'Slice', [operand, `${name}.start`, `${name}.stop`, `${name}.axes`]),
];

async function submitByHand(inputs, nodes, outputs) {
  const source = makeGraph([...inputs, makeTensor('device_id', [], 'int64')], [...deviceIndex, ...nodes], outputs);
  const name = await server.submitGraph(source);
  await server.runPasses(name, markDeviceId);
  return name;
}

const makeRawConstant = (name, dtype, shape, array) =>
  makeNode(name, 'Const', [], { value: { dtype, shape, data: Buffer.from(array.buffer).toString('base64') } });
const findInitializer = ({ model }, tensorName) => model.graph.initializer.find(({ name }) => name === tensorName);
const range = (start, stop) => Array.from({ length: stop - start }, (_, i) => start + i);

test('a rank has only its part of a packed weight that spans several chunks', async () => {
  const [rowCount, columnCount] = [701, 1000];
  const nodes = [
    makeRawConstant('flat', 'int32', [rowCount * columnCount], Int32Array.from(range(0, rowCount * columnCount))),
    makeInt64Vector('shape', [rowCount, columnCount]),
    makeNode('matrix', 'Reshape', ['flat', 'shape']),
    ...makeSlice('gate', 'matrix', 1, [0, 301], [301, 500]),
    ...makeSlice('up', 'matrix', -1, [500, 801], [801, 9999]),
    makeNode('w', 'Concat', ['gate', 'up'], { axis: 1 }),
    makeNode('y', 'MatMul', ['x', 'w']),
  ];
  const name = await submitByHand([makeTensor('x', [1, rowCount], 'int32')], nodes, ['y']);
  const columns = [
    [...range(0, 301), ...range(500, 801)],
    [...range(301, 500), ...range(801, 1000)],
  ];
  for (const [index, rank] of (await readRanks(server, name)).ranks.entries()) {
    const expected = Int32Array.from(
      range(0, rowCount).flatMap((row) => columns[index].map((column) => row * columnCount + column)),
    );
    assert.ok(getTensorPayload(findInitializer(rank, 'w')).equals(Buffer.from(expected.buffer)));
    assert.deepEqual([rank.inputs, rank.weight_bytes, rank.model.graph.node.length], [['x'], expected.byteLength, 1]);
  }
  // The command line reads the weight from the database, not from the server's memory.
  assert.equal(server.runCli('export', name, '--db', server.db, '--format', 'ranks', '-o', 'ranks.tar').status, 0);
  assert.ok(readFileSync(join(server.directory, 'ranks.tar')).equals(await server.exportGraph(name, 'ranks')));
});

test('a 4-bit weight is sliced at byte boundaries, and otherwise at run time', async () => {
  const nodes = [
    makeRawConstant('packed', 'int4', [100, 4], Uint8Array.from(range(0, 200))),
    makeNode('wide', 'Cast', ['packed'], { to: 3 }),
    ...makeSlice('part', 'wide', 1, [2, 1], [4, 3]),
    makeNode('w', 'Cast', ['part'], { to: 22 }),
    makeNode('y', 'DequantizeLinear', ['w', 'scale']),
  ];
  const { ranks } = await readRanks(server, await submitByHand([makeTensor('scale', [])], nodes, ['y']));
  assert.deepEqual(
    [...getTensorPayload(findInitializer(ranks[0], 'w'))],
    range(0, 100).map((row) => 2 * row + 1),
  );
  assert.deepEqual(
    ranks[1].model.graph.node.map(({ opType }) => opType),
    ['Cast', 'Slice', 'Cast', 'DequantizeLinear'],
  );
});

test('an input is sliced only if every consumer reads the same range, and keeps its whole shape', async () => {
  const nodes = [
    ...makeSlice('a.part', 'a', 1, [0, 2], [2, 5]),
    makeNode('a.shape', 'Shape', ['a']),
    ...makeSlice('b.part', 'b', 1, [0, 2], [2, 5]),
    makeNode('b.whole', 'Neg', ['b']),
    ...makeSlice('c.first', 'c', 1, [0, 1], [1, 2]),
    ...makeSlice('c.second', 'c', 1, [2, 3], [3, 4]),
    ...makeSlice('d.part', 'd', 0, [0, 1], [1, 2]),
  ];
  const inputs = ['a', 'b', 'c', 'd'].map((input) => makeTensor(input, ['n', 5]));
  const name = await submitByHand(inputs, nodes, [
    'a.part',
    'a.shape',
    'b.part',
    'b.whole',
    'c.first',
    'c.second',
    'd.part',
  ]);
  const [, rank] = (await readRanks(server, name)).ranks;
  assert.deepEqual(rank.slices, { a: { axis: 1, start: 2, stop: 5 } });
  const feed = createFeed({ inputs: [makeTensor('a', ['n', 3]), ...inputs.slice(1)] });
  const [outputs] = await runModel(rank.path, feed);
  assert.deepEqual([outputs['a.part'].data, [...outputs['a.shape'].data]], [feed.a.data, [3n, 5n]]);
});

test('a sliced input keeps only its part of its default', async () => {
  const input = { ...makeTensor('w', [2, 3]), default: makeLiteral([1, 2, 3, 4, 5, 6], [2, 3]) };
  const name = await submitByHand([input], makeSlice('y', 'w', 1, [0, 1], [1, 3]), ['y']);
  const [, rank] = (await readRanks(server, name)).ranks;
  assert.deepEqual([rank.slices, rank.weight_bytes], [{ w: { axis: 1, start: 1, stop: 3 } }, 16]);
  assert.deepEqual([...(await runModel(rank.path, {}))[0].y.data], [2, 3, 5, 6]);
});

test('under a tensor cut, KV caches stay on their ranks, and logits are whole', async () => {
  const { ranks } = await readRanks(server, await submitSharded(makeOptimumDecoder(), { devices: 4, cut: 'tensor' }));
  for (const [index, { slices, inputs, outputs }] of ranks.entries()) {
    const caches = [...inputs, ...outputs].filter((tensor) => /^(past|present)/.test(tensor));
    const heads = { axis: 1, start: 2 * index, stop: 2 * index + 2 };
    assert.equal(caches.length, 12);
    assert.deepEqual(slices, Object.fromEntries(caches.map((tensor) => [tensor, heads])));
  }
});

const twoSums = makeGraph(
  [makeTensor('x', ['n', 3])],
  [makeNode('sine', 'Sin', ['x']), makeNode('a', 'ReduceSum', ['sine']), makeNode('b', 'ReduceSum', ['x'])],
  ['a', 'b', 'sine'],
);

test('independent collectives are chained in one order, and identify their rank and export', async () => {
  const name = await submitSharded(twoSums, { devices: 3 });
  const manifest = await readRanks(server, name);
  const describe = (rank) =>
    listCommunications(rank).map((node) => `${getAttribute(node, 'ordinal')} ${node.output[0]}`);
  for (const [index, rank] of manifest.ranks.entries()) {
    const nodes = listCommunications(rank);
    assert.equal(nodes.length, 3);
    assert.deepEqual(describe(rank), describe(manifest.ranks[0]));
    assert.deepEqual(
      nodes.slice(1).map(({ input }) => input.at(-1)),
      nodes.slice(0, -1).map(({ output }) => output[1]),
    );
    const declared = rank.model.graph.valueInfo.map((info) => info.name);
    for (const node of nodes) {
      assert.deepEqual(
        ['rank', 'rank_count', 'export_id'].map((key) => getAttribute(node, key)),
        [index, 3, manifest.export_id],
      );
      assert.ok(node.output.every((output) => declared.includes(output)));
    }
  }
  assert.equal((await readRanks(server, name)).export_id, manifest.export_id);
  assert.notEqual(
    (await readRanks(server, await submitSharded(twoSums, { devices: 2 }))).export_id,
    manifest.export_id,
  );
  assert.equal(
    (await server.exportGraph(name, 'json')).includes('export_id'),
    false,
    'the export changed the cached graph',
  );
});

test('collectives run in partitions, and in branches, loops and scans within each other', needsMpi, async () => {
  const scanBody = makeGraph(
    [makeTensor('row', [null, 3])],
    [makeNode('mean', 'ReduceMean', ['row']), makeNode('centred', 'Sub', ['row', 'mean'])],
    ['centred'],
  );
  const scanAttrs = { num_scan_inputs: 1, scan_input_axes: [1], scan_output_axes: [1] };
  const scan = makeNode('scanned', 'Scan', ['state'], scanAttrs, { graphs: { body: scanBody } });
  const loopBody = makeGraph(
    [makeTensor('i', [], 'int64'), makeTensor('go', [], 'bool'), makeTensor('state', ['n', 2, 3])],
    [
      makeNode('again', 'Identity', ['go']),
      makeNode('is_first', 'Equal', ['i', 'zero']),
      makeIfNode(
        'next',
        'is_first',
        makeGraph([], [makeNode('sine', 'Sin', ['state'])], ['sine']),
        makeGraph([], [scan], ['scanned']),
      ),
    ],
    ['again', 'next'],
  );
  const nodes = [
    makeScalar('zero', 0, 'int64'),
    makeNode('start', 'Tanh', ['x']),
    makeNode('y', 'Loop', ['count', '', 'start'], {}, { graphs: { body: loopBody } }),
  ];
  const source = makeGraph([makeTensor('x', ['n', 2, 3]), makeTensor('count', [], 'int64')], nodes, ['y'], {
    opset: 17,
  });
  const name = await submitSharded(source, { devices: 3 }, 'partition');
  assert.deepEqual(await server.querySql("SELECT op FROM nodes WHERE graph = ? AND op = 'AllReduce'", name), [
    ['AllReduce'],
  ]);
  for (const count of [0n, 3n]) {
    const feed = createFeed(source, { n: 5 });
    feed.count.data[0] = count;
    await assertRankOutputs(name, feed);
  }
});

test('a height cut with unequal shards and padded halos runs', needsMpi, async () => {
  const nodes = [
    makeWeights('w', [2, 2, 4, 1]),
    makeNode('r', 'Relu', ['x']),
    makeNode('y', 'Conv', ['r', 'w'], { pads: [1, 0, 2, 0] }),
  ];
  const source = makeGraph([makeTensor('x', [1, 2, 7, 3])], nodes, ['y']);
  await assertRankOutputs(await submitSharded(source, { devices: 3, cut: 'H' }), createFeed(source));
});

test('a graph that is not sharded, or reduces over another group, is rejected', async () => {
  const assertRejected = (name, message) =>
    server.assertError(422, message, 'GET', `/v1/graphs/${name}/export?format=ranks`);
  await assertRejected(await server.submitGraph(twoSums), /^format "ranks" requires a result of the pass "shard"/);
  const reduction = makeNode('y', 'AllReduce', ['x'], { group: 'world', group_size: 8 }, { domain: 'passbook' });
  await assertRejected(
    await submitByHand([makeTensor('x', [2])], [reduction], ['y']),
    /"y".*only collectives over the devices/,
  );
});

test('compare names the original node at which a sharded graph first differs', {
  skip: runtimeSkipReason,
}, async () => {
  const makeSource = (rowCount) =>
    makeGraph(
      [makeTensor('x', [rowCount, 64])],
      [
        makeWeights('w1', [64, 128]),
        makeWeights('w2', [128, 64]),
        makeNode('up', 'MatMul', ['x', 'w1']),
        makeNode('leaky', 'LeakyRelu', ['up'], { alpha: 0.1 }, { outputs: ['active'] }),
        makeNode('down', 'MatMul', ['active', 'w2']),
        makeNode('y', 'Tanh', ['down']),
      ],
      ['y'],
    );
  const breakNode = { name: 'edit', params: { steps: [{ do: 'set_attr', select: 'leaky', attrs: { alpha: 0.9 } }] } };
  for (const [rowCount, cut] of [
    [5, 'N'],
    // Every sample has fewer rows than devices.
    ['n', 'N'],
    [1, 'tensor'],
  ]) {
    const name = await submitSharded(makeSource(rowCount), { devices: 4, cut }, breakNode);
    const [[id]] = await server.querySql(
      "SELECT id FROM nodes_at WHERE graph = ? AND version = 1 AND name = 'leaky'",
      name,
    );
    for (const from of [1, 2]) {
      const { first_divergence: found } = await server.requestJson('POST', `/v1/graphs/${name}/compare`, {
        from,
        to: 3,
      });
      assert.deepEqual([found.name, found.op, found.node], ['active', 'LeakyRelu', id], `${cut}, from ${from}`);
    }
  }
});
