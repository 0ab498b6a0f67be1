// Plans of random graphs, verified by running them in random orders.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { Random } from '../support/graphs.mjs';
import { makeDropEdgeStep, makeEditPass, makeInt64Tensor, Planner } from '../support/plans.mjs';
import { createControlFlowGraph } from '../support/random-flow.mjs';
import { createRandomGraph, listSeeds } from '../support/random-graph.mjs';
import { createFeed } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const planner = new Planner(server);

async function runForEachSeed(count, checkSeed) {
  for (const seed of listSeeds(count))
    await checkSeed(seed, new Random(seed)).catch((error) => assert.fail(`seed ${seed}: ${error.stack}`));
}

test('streams, control edges and nested If, Case, While, Loop and Scan give the correct outputs in any order', () =>
  runForEachSeed(14, (seed, random) => {
    const source = createControlFlowGraph(seed);
    const feeds = [0, 1, 2].map((iterationCount) => ({
      ...createFeed(source, { n: iterationCount + 1 }, seed + iterationCount),
      turns: makeInt64Tensor(iterationCount),
      k: makeInt64Tensor(random.nextInteger(-1, 3)),
    }));
    const model = createControlFlowGraph(seed, { asOnnx: true });
    return planner.assertPlanOutputs(source, {
      model,
      feeds,
      orders: 4,
      streams: random.nextInteger(0, 4),
      ordered: random.nextBoolean(0.3),
    });
  }));

test('graphs with shape arithmetic give the correct outputs, also when simplified, partitioned or fused', () =>
  runForEachSeed(10, (seed, random) => {
    const source = createRandomGraph(seed, 15);
    const sizes = { name: 'set-shape', params: { symbols: { m: 3 } } };
    const partition = { name: 'partition', params: { limits: { nodes: 4 } } };
    const first = [[], ['simplify'], [sizes, partition], ['fuse'], ['simplify', 'fuse', 'unfold']][seed % 5];
    return planner.assertPlanOutputs(source, { first, orders: 3, streams: random.nextInteger(1, 3) });
  }));

test('a plan with a removed edge either fails check-plan or is still correct', async () => {
  const verdicts = { rejected: 0, correct: 0 };
  await runForEachSeed(4, async (seed, random) => {
    const [source, model] = [false, true].map((asOnnx) => createControlFlowGraph(seed, { asOnnx, size: 8 }));
    const feeds = [{ ...createFeed(source), turns: makeInt64Tensor(2), k: makeInt64Tensor(seed % 3) }];
    const { name, expected } = await planner.assertPlanOutputs(source, { model, feeds, orders: 1 });
    const edges = await server.querySql(
      `SELECT e.src, e.dst FROM edges e JOIN nodes n ON n.graph = e.graph AND n.id = e.dst
       WHERE e.graph = ? AND kind = 'control' AND n.scope != 1 ORDER BY 1, 2`,
      name,
    );
    for (const [src, dst] of random.shuffleItems(edges).slice(0, 12)) {
      const passes = [makeEditPass(makeDropEdgeStep({ id: src }, { id: dst })), 'schedule', 'check-plan'];
      const { status, bytes } = await server.sendRequest('POST', `/v1/graphs/${name}/passes`, { passes });
      verdicts[status === 200 ? 'correct' : 'rejected']++;
      if (status === 200) await planner.runPlanOrders(await server.exportGraph(name, 'plan'), feeds, expected, 3);
      else
        assert.match(
          JSON.parse(bytes).detail,
          /^pass "check-plan": (deadlock|read before write|use after free|race): /,
        );
    }
  });
  assert.ok(verdicts.rejected && verdicts.correct, JSON.stringify(verdicts));
});
