// Properties of fuse and unfold over seeded random graphs. PASSBOOK_SEEDS=5000 runs more of them.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { assertKernelOutputs, createSymbolicFeed, interpretModel } from '../support/loop-nest.mjs';
import { createFusedGraph, createFusibleGraph } from '../support/random-fused.mjs';
import { createRandomGraph, listSeeds } from '../support/random-graph.mjs';
import { assertSameBehaviour, assertSameOutputs, createFeed, runModel } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const makeSymbolValues = (seed) => ({ n: 2 + (seed % 3), m: 2 + (seed % 2) });

async function runForEachSeed(defaultCount, checkSeed) {
  for (const seed of listSeeds(defaultCount))
    await checkSeed(seed).catch((error) => assert.fail(`seed ${seed}: ${error.message}`));
}

async function assertInlinedGraph(name, feed, expected) {
  const nodes = { sql: "SELECT id FROM nodes WHERE op = 'Kernel' AND graph = ?", params: [name] };
  await server.runPasses(name, { name: 'inline', params: { nodes } });
  assert.doesNotMatch(await server.listOperators(name), /Fused|Kernel|Load|Store/);
  assertSameOutputs((await runModel(await server.exportGraph(name), feed))[0], expected);
}

test('unfolding a random fused graph keeps every output, as a loop nest and as an export', async () => {
  const totals = { unfolded: 0, split: 0, loads_merged: 0, loads_bypassed: 0, left: 0, inner: 0 };
  await runForEachSeed(150, async (seed) => {
    const [source, symbols] = [createFusedGraph(seed), makeSymbolValues(seed)];
    const feed = createSymbolicFeed(source, symbols, seed);
    const expected = interpretModel(source, feed, symbols);
    const name = await server.submitGraph(source);
    await assertKernelOutputs(server, name, feed, symbols, expected);
    const [{ stats, notes }] = (await server.runPasses(name, 'unfold')).passes;
    await assertKernelOutputs(server, name, feed, symbols, expected);
    assert.ok(stats.loads_after <= stats.loads_before);
    assert.ok(stats.unfolded || notes.length, 'a fused graph was skipped without a remark');
    assert.equal((await server.runPasses(name, 'unfold')).passes[0].changed, false);
    const inner = "SELECT count(*) FROM nodes WHERE graph = ? AND op = 'Output' AND attrs ->> 'index' IS NULL";
    const overrides = { ...stats, left: 1 - stats.unfolded, inner: (await server.querySql(inner, name))[0][0] };
    for (const key of Object.keys(totals)) totals[key] += overrides[key];
    await assertInlinedGraph(name, feed, expected);
  });
  for (const [key, total] of Object.entries(totals)) assert.ok(total > 0, `no graph had any ${key}`);
  assert.ok(totals.unfolded > 2 * totals.left);
});

test('the loop nests that fuse and unfold generate match the outputs of the runtime', async () => {
  await runForEachSeed(60, async (seed) => {
    const [source, symbols] = [createFusibleGraph(seed), makeSymbolValues(seed)];
    const name = await server.submitGraph(source);
    const feed = createSymbolicFeed(source, symbols, seed);
    const [expected] = await runModel(await server.exportGraph(name), feed);
    await server.runPasses(name, { name: 'fuse', params: { assume_equal_symbols: true } });
    await assertKernelOutputs(server, name, feed, symbols, expected);
    assert.equal((await server.runPasses(name, 'unfold')).passes[0].stats.unfolded, 1);
    await assertKernelOutputs(server, name, feed, symbols, expected);
    await assertInlinedGraph(name, feed, expected);
  });
});

test('other passes keep the outputs of random models that were fused or unfolded', async () => {
  const partition = { name: 'partition', params: { unsupported: ['Neg', 'Transpose'], limits: { nodes: 4 } } };
  const sequences = [
    ['fuse', 'simplify', 'unfold', 'infer-shapes', 'cse', 'dce'],
    ['simplify', 'fuse', partition, 'unfold', 'inline'],
    [partition, 'fuse', 'unfold', 'inline', 'simplify'],
    ['fuse', 'unfold', partition, 'simplify'],
  ];
  await runForEachSeed(60, async (seed) => {
    const source = createRandomGraph(seed, 40);
    const name = await server.submitGraph(source);
    await server.runPasses(name, ...sequences[seed % sequences.length]);
    const sizes = [
      { n: 1, m: 1 },
      { n: 2, m: 5, 'x.2': 2 },
    ];
    await assertSameBehaviour(
      server,
      name,
      sizes.map((choice) => createFeed(source, choice, seed)),
    );
    assert.equal(
      (await server.requestJson('PUT', `/v1/graphs/${name}`, await server.exportGraph(name, 'json'))).stats.added,
      0,
    );
  });
});
