// The latency of reads, alone and while passes run on a graph of 200,000 nodes.
import { measureMilliseconds, runWithServer, saveModel, uploadModel } from '../harness.mjs';
import { makeTransformer } from '../models.mjs';

const reads = {
  health: ['GET', '/v1/health'],
  'history of that graph': ['GET', '/v1/graphs/g/history'],
  'a node of that graph': ['GET', '/v1/graphs/g/nodes/1000'],
  'SQL on that graph': ['POST', '/v1/sql', { sql: "SELECT op FROM nodes WHERE graph = 'g' AND id = 1000" }],
  'export of 2,000 nodes': ['GET', '/v1/graphs/small/export'],
};

async function sampleLatencies(server, shouldContinue) {
  const times = Object.values(reads).map(() => []);
  while (shouldContinue(times[0].length))
    for (const [i, request] of Object.values(reads).entries())
      times[i].push(await measureMilliseconds(() => server.requestBytes(...request)));
  return times.map((list) => list.sort((a, b) => a - b));
}

const computeQuantile = (sorted, fraction) => sorted[Math.floor(fraction * sorted.length)];

export default () =>
  runWithServer(async (server) => {
    await uploadModel(server, saveModel('contention', makeTransformer(200000, 8)));
    await server.submitGraph(makeTransformer(2000, 8), 'small');
    const idleLatencies = await sampleLatencies(server, (rounds) => rounds < 300);
    let isRunning = true;
    const run = server
      .runPasses('g', 'simplify', { name: 'partition', params: { limits: { nodes: 50 } } }, 'inline')
      .finally(() => {
        isRunning = false;
      });
    const loadedLatencies = await sampleLatencies(server, () => isRunning);
    await run;
    return Object.keys(reads).map((read, i) => ({
      read,
      'alone, median ms': computeQuantile(idleLatencies[i], 0.5),
      'during, median ms': computeQuantile(loadedLatencies[i], 0.5),
      'alone, 99% ms': computeQuantile(idleLatencies[i], 0.99),
      'during, 99% ms': computeQuantile(loadedLatencies[i], 0.99),
    }));
  });
