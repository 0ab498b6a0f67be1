// Properties of fuse with the target "cpu" over seeded random graphs. PASSBOOK_SEEDS=5000 runs more of them.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { interpretModel } from '../support/loop-nest.mjs';
import { createDynamicGraph } from '../support/random-dynamic.mjs';
import { createRandomGraph, listSeeds } from '../support/random-graph.mjs';
import { createMovementGraph } from '../support/random-movement.mjs';
import { assertSameOutputs, createFeed, runModel } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const fuse = { name: 'fuse', params: { target: 'cpu' } };
const runExport = async (name, feed) => (await runModel(await server.exportGraph(name), feed))[0];

// Runs `checkGraph` on the graphs that ONNX Runtime can run, which excludes some with shared symbols. Resolves to the
// share of all graphs for which it returns true.
async function checkGraphs(seedCount, createGraph, checkGraph) {
  const seeds = listSeeds(seedCount);
  const failures = [];
  let checkedCount = 0;
  for (const seed of seeds) {
    const { source, feed } = createGraph(seed);
    const name = await server.submitGraph(source);
    const expected = await runExport(name, feed).catch((error) => assert.match(error.message, /re-use buffer/));
    if (!expected) continue;
    try {
      checkedCount += await checkGraph({ name, feed, expected, seed });
    } catch (error) {
      failures.push(`seed ${seed}: ${error.message.slice(0, 400)}`);
    }
  }
  assert.deepEqual(failures, []);
  return checkedCount / seeds.length;
}

// Resolves to whether the graph consists of kernels, and so was also interpreted.
async function assertFusedOutputs({ name, feed, expected }) {
  await server.runPasses(name, fuse, 'unfold');
  assertSameOutputs(await runExport(name, feed), expected);
  const model = JSON.parse(await server.exportGraph(name, 'json'));
  if (!model.nodes.every(({ op }) => op === 'Const' || op === 'Kernel')) return false;
  assertSameOutputs(interpretModel(model, feed, {}, { hasNominalSizes: true }), expected);
  return true;
}

test('reductions and data movement keep their outputs, as loop nests and as an export', async () => {
  assert.ok((await checkGraphs(50, createMovementGraph, assertFusedOutputs)) > 0.3);
});

test('shared symbols, empty tensors and control flow keep their outputs', async () => {
  assert.ok((await checkGraphs(20, createDynamicGraph, assertFusedOutputs)) > 0);
});

test('other passes keep the outputs of models that were fused for the target', async () => {
  const partition = { name: 'partition', params: { unsupported: ['Neg'], limits: { nodes: 4 } } };
  const sequences = [
    ['simplify', fuse, 'unfold', 'simplify', 'infer-shapes'],
    [partition, fuse, 'inline', fuse],
    [fuse, partition, 'fuse', 'unfold'],
  ];
  const createGraph = (seed) => {
    if (seed % 2) return createMovementGraph(seed);
    const source = createRandomGraph(seed, 30);
    return { source, feed: createFeed(source, { n: 2, m: 5, 'x.2': 2 }, seed) };
  };
  const share = await checkGraphs(12, createGraph, async ({ name, feed, expected, seed }) => {
    await server.runPasses(name, ...sequences[seed % sequences.length]);
    assertSameOutputs(await runExport(name, feed), expected);
    const { stats } = await server.requestJson('PUT', `/v1/graphs/${name}`, await server.exportGraph(name, 'json'));
    assert.equal(stats.added, 0);
    return true;
  });
  assert.ok(share > 0.5);
});
