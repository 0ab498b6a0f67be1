// The executor of plans beside one ONNX Runtime session of the same version, from the timelines of `execute`.
import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { writeNpz } from '../../support/mpi.mjs';
import { makeDecoderFeed, makeOptimumDecoder } from '../../support/optimum-decoder.mjs';
import { createFeed } from '../../support/runtime.mjs';
import { runWithServer, saveModel, uploadModel } from '../harness.mjs';
import { makeResnet } from '../models.mjs';

const RUN_COUNT = 10;

function makeDecoderCase(configuration, tokenCount) {
  return [makeOptimumDecoder(configuration), makeDecoderFeed([...Array(tokenCount).keys()], 16, configuration)];
}

const cases = {
  'decoder of width 1,024': () =>
    makeDecoderCase({ headCount: 16, headSize: 64, layerCount: 2, vocabularySize: 4096 }, 32),
  'decoder of width 64': () => makeDecoderCase({ headCount: 4, headSize: 16, layerCount: 12, vocabularySize: 256 }, 32),
  ResNet: () => [makeResnet(8, 32), createFeed({ inputs: [{ name: 'x', dtype: 'float32', shape: [8, 32, 32, 32] }] })],
};

// The time is the best run, and the memory is the peak of the process that runs the model.
function measureVersion(server) {
  const options = ['--url', server.url, '--inputs', 'in.npz', '-o', 'out.npz', '--trace', 'trace.json'];
  const { status, stderr } = server.runCli('execute', 'g', ...options, '--runs', String(RUN_COUNT));
  assert.equal(status, 0, stderr);
  const { traceEvents } = JSON.parse(readFileSync(join(server.directory, 'trace.json')));
  const runs = traceEvents.filter(({ cat, name }) => cat === 'stage' && name === 'Main');
  return {
    'load ms': runs[0].ts / 1000,
    'run ms': Math.min(...runs.map(({ dur }) => dur)) / 1000,
    'peak MB': traceEvents.find(({ ph }) => ph === 'C').args.bytes >> 20,
  };
}

export default async function measureExecution() {
  const rows = [];
  for (const [model, makeCase] of Object.entries(cases)) {
    const [bytes, feed] = makeCase();
    const inputs = Object.fromEntries(Object.entries(feed).map(([name, { dims }]) => [name, dims]));
    const path = saveModel('execute', bytes);
    for (const streams of [1, 2])
      await runWithServer(async (server) => {
        writeNpz(join(server.directory, 'in.npz'), feed);
        await uploadModel(server, path);
        await server.runPasses('g', { name: 'set-shape', params: { inputs } }, 'simplify');
        if (streams === 1) rows.push({ model, 'runs in': 'one session', launches: 1, ...measureVersion(server) });
        const { passes } = await server.runPasses(
          'g',
          { name: 'assign-streams', params: { streams } },
          'lower',
          'schedule',
        );
        rows.push({
          model,
          'runs in': `plan, streams=${streams}`,
          launches: passes[1].stats.launches,
          ...measureVersion(server),
        });
      });
  }
  return rows;
}
