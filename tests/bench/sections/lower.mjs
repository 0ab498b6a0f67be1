// Microseconds per kernel of each step, which should stay constant as the graph grows.
import { measureMilliseconds, runWithServer, saveModel, uploadModel } from '../harness.mjs';
import { makeTransformer } from '../models.mjs';

const fixSizes = { name: 'set-shape', params: { symbols: { batch: 1, sequence: 16 } } };
const steps = {
  'assign-streams': (server) => server.runPasses('g', 'assign-streams'),
  lower: (server) => server.runPasses('g', 'lower'),
  schedule: (server) => server.runPasses('g', 'schedule'),
  'check-plan': (server) => server.runPasses('g', 'check-plan'),
  plan: (server) => server.exportGraph('g', 'plan'),
  trace: (server) => server.exportGraph('g', 'trace'),
};

async function measureLowering(server, path, shapes) {
  await uploadModel(server, path);
  if (shapes === 'static') await server.runPasses('g', fixSizes);
  const times = {};
  let kernels;
  for (const [name, runStep] of Object.entries(steps))
    times[name] = await measureMilliseconds(async () => {
      const response = await runStep(server);
      kernels ??= response.passes[0].stats.kernels;
    });
  return { kernels, times };
}

export default async () => {
  const rows = [];
  for (const nodes of [2000, 20000, 200000]) {
    const path = saveModel('lower', makeTransformer(nodes, 8));
    for (const shapes of ['static', 'dynamic']) {
      const runs = [];
      while (runs.length < (nodes > 20000 ? 1 : 3))
        runs.push(await runWithServer((server) => measureLowering(server, path, shapes)));
      const [{ kernels }] = runs;
      const getMinTimePerKernel = (name) => (1000 * Math.min(...runs.map(({ times }) => times[name]))) / kernels;
      rows.push({
        nodes,
        shapes,
        kernels,
        ...Object.fromEntries(Object.keys(steps).map((name) => [`${name} µs`, getMinTimePerKernel(name)])),
      });
    }
  }
  return rows;
};
