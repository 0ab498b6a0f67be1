// Shared by the benchmark sections: timing, scratch files and servers.
import { createReadStream, mkdtempSync, readFileSync, statSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { Server } from '../support/server.mjs';
import { makeTransformer } from './models.mjs';

export const scratchDirectory = mkdtempSync(join(tmpdir(), 'passbook-bench-'));
export function saveModel(name, bytes) {
  writeFileSync(join(scratchDirectory, `${name}.onnx`), bytes);
  return join(scratchDirectory, `${name}.onnx`);
}

export async function measureMilliseconds(runTask) {
  const start = performance.now();
  await runTask();
  return performance.now() - start;
}

export async function measureMinimum(runs, measureRun) {
  const times = [];
  for (let run = 0; run < runs; run++) times.push(await measureRun());
  return Math.min(...times);
}

// Returns the peak resident set size, or undefined once the process has exited.
export function readPeakMegabytes({ pid }) {
  const [, kilobytes] = readFileSync(`/proc/${pid}/status`, 'utf8').match(/VmHWM:\s*(\d+)/) ?? [];
  return kilobytes && kilobytes >> 10;
}

// Uses a new database for each measurement, so that no weight is already stored.
export async function runWithServer(runTask) {
  const server = await new Server().startProcess();
  return runTask(server).finally(() => server.stopAndDeleteFiles());
}

export const uploadModel = (server, path, name = 'g') =>
  server.requestBytes('PUT', `/v1/graphs/${name}`, createReadStream(path, { highWaterMark: 1 << 20 }), {
    'Content-Length': statSync(path).size,
  });

// Returns the minimum time of three runs of each of `steps`, at three graph sizes.
export async function measureScaling(steps, makeModel = (nodes) => makeTransformer(nodes, 8)) {
  const rows = [];
  for (const nodes of [2000, 20000, 200000]) {
    const [path, row] = [saveModel('growth', makeModel(nodes)), { nodes }];
    for (let run = 0; run < 3; run++) {
      await runWithServer(async (server) => {
        for (const [name, runStep] of Object.entries(steps))
          row[`${name} ms`] = Math.min(
            row[`${name} ms`] ?? Infinity,
            await measureMilliseconds(() => runStep(server, path)),
          );
      });
    }
    rows.push(row);
  }
  return rows;
}
