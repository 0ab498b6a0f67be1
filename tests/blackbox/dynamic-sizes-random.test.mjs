// fuse, unfold and partition on seeded random graphs with shared symbols, broadcast sizes of 1, empty tensors, old
// opsets and control flow. PASSBOOK_SEEDS=5000 runs more of them.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { interpretModel } from '../support/loop-nest.mjs';
import { assertPartsOutputs } from '../support/parts.mjs';
import { createDynamicGraph } from '../support/random-dynamic.mjs';
import { listSeeds } from '../support/random-graph.mjs';
import { assertSameOutputs, runModel } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const partition = { name: 'partition', params: { unsupported: ['Transpose', 'Tanh'], limits: { nodes: 4 } } };
const runExport = async (name, feed) => (await runModel(await server.exportGraph(name), feed))[0];

// ONNX Runtime reuses buffers between tensors of equal declared shapes, so it cannot run every original graph.
// Resolves to the results of `checkSeed` for the graphs that it runs.
async function checkGraphs(seedCount, options, checkSeed) {
  const results = [];
  for (const seed of listSeeds(seedCount)) {
    const { source, feed } = createDynamicGraph(seed, options);
    const name = await server.submitGraph(source);
    const expected = await runExport(name, feed).catch((error) => assert.match(error.message, /re-use buffer/));
    if (!expected) continue;
    results.push(
      await checkSeed({ name, feed, expected, seed }).catch((error) => assert.fail(`seed ${seed}: ${error.message}`)),
    );
  }
  assert.ok(results.length > listSeeds(seedCount).length / 2);
  return results;
}

test('fuse, unfold and partition keep the outputs, in any order', async () => {
  const pipelines = [
    ['fuse', 'unfold', partition, 'inline'],
    [partition, 'fuse', 'unfold'],
    ['fuse', partition, 'unfold', 'simplify'],
    ['fuse', 'unfold', 'infer-shapes'],
  ];
  await checkGraphs(48, {}, async ({ name, feed, expected, seed }) => {
    for (const pass of pipelines[seed % pipelines.length]) {
      await server.runPasses(name, pass);
      assertSameOutputs(await runExport(name, feed), expected);
      if (pass === partition) await assertPartsOutputs(server, name, feed);
    }
  });
});

test('kernels get buffers of the shapes that they declare, and compute the outputs as loop nests', async () => {
  const results = await checkGraphs(80, { isFusible: true }, async ({ name, feed, expected }) => {
    for (const pass of ['fuse', 'unfold']) {
      await server.runPasses(name, pass);
      assertSameOutputs(await runExport(name, feed), expected);
      const model = JSON.parse(await server.exportGraph(name, 'json'));
      const isAllFused = model.nodes.every(({ op, domain }) => op === 'Const' || domain === 'passbook');
      if (!isAllFused) return false;
      assertSameOutputs(interpretModel(model, feed), expected);
    }
    return true;
  });
  assert.ok(results.filter(Boolean).length > results.length / 5);
});
