// Times a list of steps on graphs of three sizes, and on the smallest in a database with many graphs.
import { copyFileSync } from 'node:fs';
import { join } from 'node:path';
import { makeGraph, makeNode, makeTensor } from '../support/graphs.mjs';
import { Server } from '../support/server.mjs';
import { measureMilliseconds, runWithServer, saveModel, scratchDirectory } from './harness.mjs';
import { makeTransformer } from './models.mjs';

const GRAPH_COUNT = 1000;
const settings = {
  '2,000': { nodes: 2000, runs: 3 },
  '20,000': { nodes: 20000, runs: 2 },
  '200,000': { nodes: 200000, runs: 1 },
  '2,000, crowded': { nodes: 2000, runs: 3, isPopulated: true },
};

export const makeSingleNodeEdit = (value) => ({
  name: 'edit',
  params: { steps: [{ do: 'set_attr', select: 1000, marks: { note: value } }] },
});

let populatedDatabase;

// 1,000 graphs, of which "g" has 1,000 versions.
function createPopulatedDatabase() {
  populatedDatabase ??= runWithServer(async (server) => {
    await server.submitGraph(makeTransformer(2000, 8), 'g');
    for (let version = 2; version <= GRAPH_COUNT; version++) await server.runPasses('g', makeSingleNodeEdit(version));
    const chain = Array.from({ length: 200 }, (_, i) => makeNode(`x${i + 1}`, 'Relu', [`x${i}`]));
    for (let i = 1; i < GRAPH_COUNT; i++)
      await server.submitGraph(makeGraph([makeTensor('x0', [i])], chain, ['x200']), `crowd${i}`);
    server.runCli('backup', join(scratchDirectory, 'crowded.db'));
    return join(scratchDirectory, 'crowded.db');
  });
  return populatedDatabase;
}

async function runSteps(steps, { nodes, isPopulated }, path) {
  const [server, times] = [new Server(), {}];
  if (isPopulated) copyFileSync(await createPopulatedDatabase(), server.db);
  await server.startProcess();
  try {
    for (const [name, runStep] of Object.entries(steps)) {
      let result;
      const time = await measureMilliseconds(async () => {
        try {
          result = await runStep({ server, path, nodes, first: isPopulated ? GRAPH_COUNT + 1 : 1 });
        } catch (error) {
          console.error(`${name}, at ${nodes} nodes: ${error.message}`);
          process.exitCode = 1;
          result = false;
        }
      });
      if (result !== false) times[name] = time;
    }
  } finally {
    await server.stopAndDeleteFiles();
  }
  return times;
}

// The steps run in order on one server. Each receives the model's `path` and `nodes`, and `first`, the version that
// submitting the model as "g" creates. A step that returns false leaves its cell empty; a step whose name starts with
// "(" is untimed setup.
export async function measureAcrossSettings(heading, steps) {
  const rows = Object.keys(steps)
    .filter((name) => !name.startsWith('('))
    .map((name) => ({ [heading]: name }));
  for (const [column, setting] of Object.entries(settings)) {
    const path = saveModel('settings', makeTransformer(setting.nodes, 8));
    for (let run = 0; run < setting.runs; run++) {
      const times = await runSteps(steps, setting, path);
      for (const row of rows.filter((row) => row[heading] in times))
        row[column] = Math.min(row[column] ?? Infinity, times[row[heading]]);
    }
  }
  return rows;
}

// Checks that a section covers the product: each of `names` must be a prefix of a step name.
export function requireSteps(steps, names) {
  const missing = names.filter(
    (name) => !Object.keys(steps).some((step) => step === name || step.startsWith(`${name} `)),
  );
  if (missing.length) throw new Error(`the benchmark has no step for ${missing.join(', ')}`);
}
