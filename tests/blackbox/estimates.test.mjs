// FLOP and byte estimates are correct at the assumed sizes, or report what is unknown.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { makeConstant, makeGraph, makeNode, makeScalar, makeTensor, makeWeights } from '../support/graphs.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const makePartitionPass = (limits) => ({ name: 'partition', params: { limits } });
const makeConvNode = (name, input) => makeNode(name, 'Conv', [input, 'w'], { pads: [1, 1, 1, 1] });
const filters = makeWeights('w', [2, 2, 3, 3]);
const FLOPS_PER_PIXEL = 2 * 2 * 2 * 9;

async function getFlops(name) {
  const { flops, flops_unknown_nodes } = await server.requestJson('GET', `/v1/graphs/${name}`);
  return [flops, flops_unknown_nodes];
}

// Symbolic inference loses sizes that are scaled by 0.3. At 128 they are 38.
const scaled = makeGraph(
  [makeTensor('x', [1, 2, 'h', 'w_'])],
  [
    filters,
    makeConstant('scales', [1, 1, 0.3, 0.3], [4]),
    makeNode('small', 'Resize', ['x', '', 'scales']),
    makeConvNode('a', 'small'),
    makeConvNode('b', 'a'),
    makeConvNode('y', 'b'),
  ],
  ['y'],
);
const CONV_FLOPS = 38 * 38 * FLOPS_PER_PIXEL;
const SCALED_FLOPS = 2 * 38 * 38 + 3 * CONV_FLOPS;

const selected = makeGraph(
  [makeTensor('x', [4, 4])],
  [makeNode('a', 'Relu', ['x']), makeNode('indices', 'NonZero', ['a']), makeNode('y', 'Neg', ['indices'])],
  ['y'],
);

test('sizes that symbolic inference loses are counted at the assumed input sizes', async () => {
  assert.deepEqual(await getFlops(await server.submitGraph(scaled)), [SCALED_FLOPS, 0]);
});

test('a node whose size depends on data is unknown', async () => {
  assert.deepEqual(await getFlops(await server.submitGraph(selected)), [16, 1]);
});

test('the symbols that an unknown operator declares are counted at their assumed values', async () => {
  const unknown = makeNode('u', 'Mystery', ['x'], {}, { domain: 'acme', outputs: [makeTensor('u', ['n', 's'])] });
  const name = await server.submitGraph(
    makeGraph([makeTensor('x', ['n', 's'])], [unknown, makeNode('y', 'Neg', ['u'])], ['y']),
  );
  assert.deepEqual(await getFlops(name), [128, 1]);
});

test("a loop's body counts once per iteration, and an unknown trip count is reported", async () => {
  const body = makeGraph(
    [makeTensor('i', [], 'int64'), makeTensor('go', [], 'bool'), makeTensor('state', [4])],
    [makeNode('again', 'Identity', ['go']), makeNode('next', 'Neg', ['state'])],
    ['again', 'next'],
  );
  const loop = makeNode('y', 'Loop', ['limit', '', 'x'], {}, { graphs: { body } });
  const x = makeTensor('x', [4]);
  assert.deepEqual(
    await getFlops(await server.submitGraph(makeGraph([x], [makeScalar('limit', 5, 'int64'), loop], ['y']))),
    [20, 0],
  );
  assert.deepEqual(
    await getFlops(await server.submitGraph(makeGraph([x, makeTensor('limit', [], 'int64')], [loop], ['y']))),
    [4, 1],
  );
});

test('each call of a function counts at its own sizes', async () => {
  const functions = [makeGraph(['p'], [makeNode('q', 'Sin', ['p'])], ['q'], { name: 'F', domain: 'local' })];
  const makeCallNode = (name, input) => makeNode(name, 'F', [input], {}, { domain: 'local' });
  const source = makeGraph(
    [makeTensor('a', [3]), makeTensor('b', [7])],
    [makeCallNode('y', 'a'), makeCallNode('z', 'b')],
    ['y', 'z'],
    {
      functions,
    },
  );
  assert.deepEqual(await getFlops(await server.submitGraph(source)), [10, 0]);
});

test('a graph that is sharded by height counts its last device', async () => {
  const source = makeGraph(
    [makeTensor('x', [1, 2, 7, 4])],
    [filters, makeConvNode('a', 'x'), makeConvNode('y', 'a')],
    ['y'],
  );
  const { after } = await server.runPasses(await server.submitGraph(source), { name: 'shard', params: { cut: 'H' } });
  assert.deepEqual(
    [after.flops, after.flops_unknown_nodes, after.flops_assume],
    [2 * 4 * 4 * FLOPS_PER_PIXEL, 0, { device_id: 1 }],
  );
});

test('a plan has the FLOPs of the graph that it was lowered from', async () => {
  for (const source of [scaled, selected]) {
    const { before, after } = await server.runPasses(await server.submitGraph(source), 'lower', 'schedule');
    for (const key of ['flops', 'flops_assume', 'flops_unknown_nodes']) assert.deepEqual(after[key], before[key]);
  }
});

test('assign-streams counts the nodes whose time is unknown', async () => {
  const countUnknownCostNodes = async (source) =>
    (await server.runPasses(await server.submitGraph(source), 'assign-streams')).passes[0].stats.cost_unknown_nodes;
  assert.deepEqual([await countUnknownCostNodes(scaled), await countUnknownCostNodes(selected)], [undefined, 2]);
});

test('the limits of partition use the recovered sizes', async () => {
  const tensorBytes = 2 * 38 * 38 * 4;
  for (const [limits, expected] of [
    [{ flops: 1.5 * CONV_FLOPS }, 3],
    [{ activation_bytes: 2 * tensorBytes }, 2],
  ]) {
    const [{ stats }] = (await server.runPasses(await server.submitGraph(scaled), makePartitionPass(limits))).passes;
    assert.deepEqual([stats.partitions, stats.cut_bytes], [expected, (expected - 1) * tensorBytes]);
  }
});

test('a node of unknown cost is excluded from a partition with a limit on that cost', async () => {
  const [{ stats, notes }] = (
    await server.runPasses(await server.submitGraph(selected), makePartitionPass({ flops: 1e6 }))
  ).passes;
  assert.deepEqual([stats.nodes_outside, stats.flops_unknown_nodes, notes[0].name], [1, 1, 'y']);
  assert.match(notes[0].reason, /the node's flops cannot be estimated/);
});
