// simplify on seeded random graphs with many edge cases. PASSBOOK_SEEDS=5000 runs more of them.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { createEdgeFeed, createEdgeGraph, insertExtremeValues } from '../support/random-edge-graph.mjs';
import { listSeeds } from '../support/random-graph.mjs';
import { assertSameOutputs, openSession, runModel } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const ordinarySizes = [
  { 'x.0': 1, 'x.2': 1, 'z.0': 1 },
  { 'x.0': 2, 'x.2': 5, 'z.0': 3 },
];
const emptySizes = [
  { 'x.0': 0, 'x.2': 2, 'z.0': 3 },
  { 'x.0': 3, 'x.2': 0, 'z.0': 0 },
];

const createOrdinaryFeeds = (source, seed) =>
  [...ordinarySizes, ...emptySizes].map((sizes) => createEdgeFeed(source, sizes, seed));

// Resolves to the feeds on which `model` runs, each with its outputs.
async function collectRuns(model, feeds) {
  const session = await openSession(model).catch(() => null);
  const runs = [];
  for (const feed of session ? feeds : []) {
    const outputs = await session.run(feed).catch(() => null);
    if (outputs) runs.push({ feed, outputs });
  }
  await session?.release();
  return runs;
}

// Resolves to the number of feeds that it compared.
async function compareSeed(seed, pass, { createFeeds = createOrdinaryFeeds, tolerance, generator }) {
  const source = createEdgeGraph(seed, generator);
  const name = await server.submitGraph(source);
  const runs = await collectRuns(await server.exportGraph(name), createFeeds(source, seed));
  if (!runs.length) return 0;
  await server.runPasses(name, pass);
  const results = await runModel(await server.exportGraph(name), ...runs.map(({ feed }) => feed));
  for (const [index, outputs] of results.entries()) assertSameOutputs(outputs, runs[index].outputs, tolerance);
  assert.equal(
    (await server.runPasses(name, pass)).passes[0].changed,
    false,
    'a second run of the pass changed the graph',
  );
  return runs.length;
}

// Also asserts that ONNX Runtime ran the original for more than half of the seeds.
async function assertOutputsKept(seedCount, pass, options = {}) {
  const failures = [];
  let comparedCount = 0;
  for (const seed of listSeeds(seedCount)) {
    try {
      if (await compareSeed(seed, pass, options)) comparedCount += 1;
    } catch (error) {
      failures.push(`seed ${seed}: ${error.message.split('\n')[0]}`);
    }
  }
  assert.equal(failures.length, 0, failures.join('\n'));
  assert.ok(comparedCount > listSeeds(seedCount).length / 2, `only ${comparedCount} graphs were compared`);
}

test('simplify keeps the outputs for empty tensors, and for different sizes that share a symbol', () =>
  assertOutputsKept(120, 'simplify'));

test('fold-constants keeps the outputs of the edge-case graphs', () => assertOutputsKept(30, 'fold-constants'));

test('a model still loads after simplify if a body that is not executed would fail', () =>
  assertOutputsKept(100, 'simplify', {
    generator: {
      stepCount: 2,
      stepNames: ['addFailingBody', 'addConditionalSqueeze', 'addTranspose'],
      opsets: [11, 13, 18],
    },
  }));

test('the rules that do not round keep infinities, NaN and extreme values exactly', () => {
  const skip = ['fuse-affine', 'fuse-input-scale', 'fuse-gemm', 'fuse-normalisation'];
  const createExtremeFeeds = (source, seed) =>
    ordinarySizes.map((sizes) => insertExtremeValues(createEdgeFeed(source, sizes, seed), seed));
  return assertOutputsKept(
    60,
    { name: 'simplify', params: { skip } },
    { createFeeds: createExtremeFeeds, tolerance: 0 },
  );
});
