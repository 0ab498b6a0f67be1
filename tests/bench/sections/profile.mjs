// The time and the server's memory for a profile of more and more samples, and the cost of a search for `max_error`.
import { execFileSync } from 'node:child_process';
import { join } from 'node:path';
import { Random } from '../../support/graphs.mjs';
import { writeNpz } from '../../support/mpi.mjs';
import { ort } from '../../support/runtime.mjs';
import { binaryPath } from '../../support/server.mjs';
import {
  measureMilliseconds,
  readPeakMegabytes,
  runWithServer,
  saveModel,
  scratchDirectory,
  uploadModel,
} from '../harness.mjs';
import { makeResnet, makeTransformer } from '../models.mjs';

function saveSample(seed) {
  const path = join(scratchDirectory, `sample${seed}.npz`);
  writeNpz(path, { x: new ort.Tensor('float32', new Random(seed).nextFloats(4 * 32 * 32 * 32), [4, 32, 32, 32]) });
  return path;
}

async function measureProfile(server, paths) {
  await uploadModel(server, saveModel('profiled', makeResnet(4, 32)));
  const ms = await measureMilliseconds(() =>
    execFileSync(binaryPath, ['profile', 'g', '--url', server.url, '--inputs', ...paths]),
  );
  return { task: `profile, ${paths.length} samples of 0.5 MB`, ms, 'server MB': readPeakMegabytes(server.process) };
}

// The bound is half of the error of converting every node.
async function measureSearch(server, nodeCount) {
  await uploadModel(server, saveModel('searched', makeTransformer(nodeCount, 32)));
  await server.runPasses('g', 'simplify');
  await server.requestJson('POST', '/v1/graphs/g/profile', { samples: 1 });
  const convertGraph = async (max_error) => {
    const passes = [{ name: 'convert-precision', params: { dtype: 'float16', max_error } }];
    return (await server.requestJson('POST', '/v1/graphs/g/passes', { passes, dry_run: true })).passes[0];
  };
  const bound = (await convertGraph(1)).search.unbounded_error / 2;
  let report;
  const ms = await measureMilliseconds(async () => {
    report = await convertGraph(bound);
  });
  return {
    task: `search, ${report.search.candidates} candidates`,
    ms,
    'model runs': report.stats.model_runs,
    kept: report.search.kept.length,
  };
}

export default async function measureProfiles() {
  const paths = Array.from({ length: 300 }, (_, index) => saveSample(index + 1));
  const rows = [];
  for (const count of [3, 100, 300])
    rows.push(await runWithServer((server) => measureProfile(server, paths.slice(0, count))));
  for (const nodeCount of [100, 1000]) rows.push(await runWithServer((server) => measureSearch(server, nodeCount)));
  return rows;
}
