// The export of a 3 GB model to 8 ranks, and the growth of `partition` with "devices" and of the export.
import { execFileSync } from 'node:child_process';
import { mkdtempSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { measureScaling, scratchDirectory, uploadModel } from '../harness.mjs';
import { measureCommand, writeModel } from './memory.mjs';

const DEVICES = 8;

async function measureExport(directory, passArguments) {
  await measureCommand(directory, ['run-pass', 'large', '-p', ...passArguments, '--param', `devices=${DEVICES}`]);
  const row = await measureCommand(directory, ['export', 'large', '--format', 'ranks', '-o', 'ranks.tar']);
  const { ranks } = JSON.parse(execFileSync('tar', ['xOf', 'ranks.tar', 'manifest.json'], { cwd: directory }));
  rmSync(join(directory, 'ranks.tar'));
  await measureCommand(directory, ['revert', 'large', '1']);
  const megabytes = ranks.map((rank) => Math.round(rank.weight_bytes / 2 ** 20)).join(' ');
  return { ...row, step: `export after ${passArguments[0]}`, 'MB of weights by rank': megabytes };
}

export default async function measureRanks() {
  const directory = mkdtempSync(join(scratchDirectory, 'ranks-'));
  writeModel(directory);
  await measureCommand(directory, ['submit', 'large.onnx']);
  rmSync(join(directory, 'large.data'));
  const rows = [
    await measureExport(directory, ['shard', '--param', 'cut=tensor']),
    await measureExport(directory, ['partition']),
  ];
  rmSync(directory, { recursive: true });
  const growth = await measureScaling({
    submit: uploadModel,
    stages: (server) => server.runPasses('g', { name: 'partition', params: { devices: DEVICES } }),
    export: (server) => server.exportGraph('g', 'ranks'),
  });
  return [...rows, ...growth];
}
