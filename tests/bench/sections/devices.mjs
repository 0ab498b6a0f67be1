// A decoder of 360 MB on single-threaded MPI ranks, in ONNX Runtime for Python.
import assert from 'node:assert/strict';
import { statSync } from 'node:fs';
import { join } from 'node:path';
import { exportRanks, runPythonRanks, writeNpz } from '../../support/mpi.mjs';
import { makeDecoderFeed, makeOptimumDecoder } from '../../support/optimum-decoder.mjs';
import { runWithServer, saveModel, scratchDirectory, uploadModel } from '../harness.mjs';

const CONFIGURATION = { headCount: 16, headSize: 64, layerCount: 6, vocabularySize: 4096 };
const [PROMPT_LENGTH, PAST_LENGTH, RUN_COUNT] = [32, 16, 20];

// The time is the slowest rank's best run.
function measureRanks(split, models, inputs) {
  const tasks = models.map((model) => ({ model, inputs, runs: RUN_COUNT }));
  const { status, stdout, stderr } = runPythonRanks(tasks.length, 'run_rank.py', [JSON.stringify(tasks)]);
  assert.equal(status, 0, stderr);
  const results = stdout
    .trim()
    .split('\n')
    .map((line) => JSON.parse(line))
    .sort((a, b) => a.rank - b.rank);
  return {
    split,
    ranks: models.length,
    ms: Math.max(...results.map(({ ms }) => ms)),
    'file MB of each rank': models.map((model) => statSync(model).size >> 20).join(', '),
    'peak MB of each rank': results.map(({ peakMegabytes }) => peakMegabytes).join(', '),
  };
}

export default async function measureDevices() {
  const [model, inputs] = [
    saveModel('decoder', makeOptimumDecoder(CONFIGURATION)),
    join(scratchDirectory, 'decoder.npz'),
  ];
  writeNpz(inputs, makeDecoderFeed([...Array(PROMPT_LENGTH).keys()], PAST_LENGTH, CONFIGURATION));
  const rows = [measureRanks('none', [model], inputs)];
  for (const [split, name, params] of [
    ['tensor', 'shard', { devices: 2, cut: 'tensor' }],
    ['tensor', 'shard', { devices: 4, cut: 'tensor' }],
    ['stages', 'partition', { devices: 2 }],
  ])
    await runWithServer(async (server) => {
      await uploadModel(server, model);
      await server.runPasses('g', { name, params });
      const directory = await exportRanks(server, 'g');
      const models = Array.from({ length: params.devices }, (_, rank) => join(directory, `rank${rank}.onnx`));
      rows.push(measureRanks(split, models, inputs));
    });
  return rows.map((row) => ({ ...row, speedup: rows[0].ms / row.ms }));
}
