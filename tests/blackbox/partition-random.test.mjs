// Properties of partition and inline over seeded random graphs. PASSBOOK_SEEDS=5000 runs more of them.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { makeGraph, makeIfNode, makeNode, makeTensor, makeWeights, Random } from '../support/graphs.mjs';
import { assertPartsOutputs } from '../support/parts.mjs';
import { createRandomGraph, listSeeds } from '../support/random-graph.mjs';
import { assertSameBehaviour, createFeed } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const makePartitionPass = (params) => ({ name: 'partition', params });
const listSubgraphs = (item) => Object.values(item.graphs ?? {});
const isComputeNode = (item) => !['Data', 'Const', 'NoOp'].includes(item.op);
const getPortName = (port) => port.name ?? port;
const listOutputNames = (item) => (item.outputs ?? [item.name]).map(getPortName);
const listScopes = (scope) => [scope, ...scope.nodes.flatMap(listSubgraphs).flatMap(listScopes)];
const containsErf = (item) => item.op === 'Erf' || listSubgraphs(item).some((body) => body.nodes.some(containsErf));
const listUsedValues = (item) => [
  ...(item.inputs ?? []),
  ...listSubgraphs(item).flatMap((body) => body.nodes.flatMap(listUsedValues)),
];

// Nested graphs with control edges, in which Erf is the unsupported operator.
function createRandomNestedGraph(seed, size, depth) {
  const random = new Random(seed);
  let next = 0;
  const createScope = (visible, count, levels) => {
    const nodes = [];
    while (nodes.length < count) {
      const name = `n${next++}`;
      const pickValue = () =>
        random.pickItem([...visible, ...nodes.slice(-3).map(getPortName), ...nodes.map(getPortName)]);
      const makeBranch = () =>
        createScope([...visible, ...nodes.map(getPortName)], random.nextInteger(1, 4), levels - 1);
      const newNode =
        levels && random.nextBoolean(0.15)
          ? makeIfNode(name, 'flag', makeBranch(), makeBranch())
          : random.nextBoolean(0.35)
            ? makeNode(name, 'Erf', [pickValue()])
            : makeNode(name, 'Max', [pickValue(), pickValue()]);
      nodes.push({ ...newNode, after: nodes.filter(() => random.nextBoolean(0.12)).map(getPortName) });
    }
    return makeGraph([], nodes, [nodes.at(-1).name]);
  };
  const { nodes, outputs } = createScope(['x', 'w'], size, depth);
  return makeGraph([makeTensor('x', [2]), makeTensor('flag', [], 'bool')], [makeWeights('w', [2]), ...nodes], outputs);
}

// Pairs of indexes into `nodes`: data edges, captures and control edges.
function listDependencies(nodes) {
  const index = new Map(nodes.flatMap((item, i) => [item.name, ...listOutputNames(item)].map((name) => [name, i])));
  const listPredecessors = (item) =>
    (item.op === 'PartitionedCall' ? (item.inputs ?? []) : listUsedValues(item)).concat(item.after ?? []);
  return nodes.flatMap((item, to) =>
    listPredecessors(item)
      .filter((name) => index.has(name))
      .map((name) => [index.get(name), to]),
  );
}

function isAcyclic(edges) {
  for (let left = edges.filter(([a, b]) => a !== b); left.length;) {
    const blocked = left.filter(([from]) => left.some(([, to]) => to === from));
    if (blocked.length === left.length) return false;
    left = blocked;
  }
  return true;
}

// Tries every assignment of the supported nodes to 0, 1, 2… partitions.
function findMinGroupCount(nodes, limit = Infinity) {
  const edges = listDependencies(nodes);
  const canAssignGroups = (groups, maxGroupCount) => {
    if (groups.length === nodes.length) return isAcyclic(edges.map((edge) => edge.map((i) => groups[i])));
    if (containsErf(nodes[groups.length]) && limit === Infinity)
      return canAssignGroups([...groups, -1 - groups.length], maxGroupCount);
    const open = Array.from({ length: Math.min(maxGroupCount, Math.max(-1, ...groups) + 2) }, (_, group) => group);
    return open.some(
      (group) =>
        groups.filter((other) => other === group).length < limit && canAssignGroups([...groups, group], maxGroupCount),
    );
  };
  for (let maxGroupCount = 0; ; maxGroupCount++) if (canAssignGroups([], maxGroupCount)) return maxGroupCount;
}

function countMinPartitions(scope) {
  const nodes = scope.nodes.filter(isComputeNode);
  return nodes
    .filter(containsErf)
    .flatMap(listSubgraphs)
    .reduce((sum, body) => sum + countMinPartitions(body), findMinGroupCount(nodes));
}

const listPartitions = (result) =>
  listScopes(result).flatMap((scope) => scope.nodes.filter(({ op }) => op === 'PartitionedCall'));
const countComputeNodes = (item) =>
  item.graphs
    ? listSubgraphs(item)
        .flatMap((body) => body.nodes.filter(isComputeNode))
        .reduce((sum, inner) => sum + countComputeNodes(inner), 0)
    : 1;

async function runPartition(source, params) {
  const name = await server.submitGraph(source);
  const { stats } = (await server.runPasses(name, makePartitionPass(params))).passes[0];
  const result = JSON.parse(await server.exportGraph(name, 'json'));
  for (const scope of listScopes(result)) assert.ok(isAcyclic(listDependencies(scope.nodes)));
  assert.equal(listPartitions(result).length, stats.partitions);
  return { name, partitions: listPartitions(result) };
}

test('partitioning by support gives the minimum count, and no partition contains an unsupported node', async () => {
  for (const seed of listSeeds(120)) {
    const source = createRandomNestedGraph(seed, 8, 2);
    const { partitions } = await runPartition(source, { unsupported: ['Erf'] });
    assert.equal(partitions.length, countMinPartitions(source), `seed ${seed}`);
    assert.ok(!partitions.some(containsErf), `seed ${seed}`);
  }
});

test('partitioning by a node limit gives the minimum count', async () => {
  for (const seed of listSeeds(30)) {
    const [source, nodes] = [createRandomNestedGraph(seed, 7, 0), 1 + (seed % 4)];
    assert.equal(
      (await runPartition(source, { limits: { nodes } })).partitions.length,
      findMinGroupCount(source.nodes.filter(isComputeNode), nodes),
      `seed ${seed}`,
    );
  }
});

function assertOrderKept(original, restored, seed) {
  const edges = listDependencies(restored.nodes).map((edge) => edge.map((i) => restored.nodes[i].name));
  for (const { name, after } of original.nodes)
    for (const earlier of after ?? [])
      assert.ok(!isAcyclic([...edges, [name, earlier]]), `seed ${seed}: ${name} no longer follows ${earlier}`);
}

test('every limit is respected, the parts run, and inline restores the graph and its order', async () => {
  const describeNodes = (scope) =>
    scope.nodes.filter(({ op }) => op !== 'NoOp').map(({ name, op, inputs }) => `${name} ${op} ${inputs ?? ''}`);
  for (const seed of listSeeds(60)) {
    const source = createRandomNestedGraph(seed, 14, 2);
    const limits = { nodes: 2 + (seed % 5), activation_bytes: 8 * (2 + (seed % 7)) };
    const { name, partitions } = await runPartition(source, { unsupported: ['Erf'], limits });
    assert.ok(
      partitions.every(
        (item) => countComputeNodes(item) <= limits.nodes && 8 * countComputeNodes(item) <= limits.activation_bytes,
      ),
      `seed ${seed}`,
    );
    await assertPartsOutputs(server, name, createFeed(source, {}, seed));
    await server.runPasses(name, 'inline');
    const restored = listScopes(JSON.parse(await server.exportGraph(name, 'json')));
    assert.deepEqual(
      restored.flatMap(describeNodes).sort(),
      listScopes(source).flatMap(describeNodes).sort(),
      `seed ${seed}`,
    );
    for (const scope of listScopes(source))
      assertOrderKept(
        scope,
        restored.find(({ nodes }) => nodes.some((item) => item.name === scope.nodes.at(-1).name)),
        seed,
      );
  }
});

test('without control edges, inline restores the identical file', async () => {
  for (const seed of listSeeds(40)) {
    const source = createRandomGraph(seed);
    const { name } = await runPartition(source, { unsupported: ['Transpose', 'Tanh', 'Slice'], limits: { nodes: 12 } });
    const feed = createFeed(source, {}, seed);
    await assertSameBehaviour(server, name, [feed]);
    await assertPartsOutputs(server, name, feed);
    await server.runPasses(name, 'inline');
    assert.equal(
      String(await server.exportGraph(name, 'json')),
      String(await server.exportGraph(name, 'json', 1)),
      `seed ${seed}`,
    );
  }
});
