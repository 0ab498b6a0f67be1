// A model of 3 GB, in external data, through the server and the command line.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { closeSync, mkdtempSync, openSync, rmSync, writeFileSync, writeSync } from 'node:fs';
import { join } from 'node:path';
import { makeOnnxModel, makeValueInfo } from '../../support/onnx.mjs';
import { binaryPath } from '../../support/server.mjs';
import { measureMilliseconds, readPeakMegabytes, runWithServer, scratchDirectory } from '../harness.mjs';

const [WIDTH, LAYERS] = [4096, 48];

export function writeModel(directory) {
  const weights = Float32Array.from({ length: WIDTH * WIDTH }, (_, i) => (i % 1009) / 1e7);
  const data = openSync(join(directory, 'large.data'), 'w');
  const graph = {
    node: [],
    initializer: [],
    input: [makeValueInfo('x0', 1, [1, WIDTH])],
    output: [makeValueInfo(`x${LAYERS}`, 1, [1, WIDTH])],
  };
  for (let layer = 0; layer < LAYERS; layer++) {
    // All chunks differ, to prevent deduplication.
    for (let i = 0; i < weights.length; i += 1 << 18) weights[i] = layer + i / weights.length;
    writeSync(data, weights);
    const span = { location: 'large.data', offset: layer * weights.byteLength, length: weights.byteLength };
    const externalData = Object.entries(span).map(([key, value]) => ({ key, value: String(value) }));
    graph.initializer.push({ name: `w${layer}`, dataType: 1, dims: [WIDTH, WIDTH], dataLocation: 1, externalData });
    graph.node.push(
      { opType: 'MatMul', input: [`x${layer}`, `w${layer}`], output: [`y${layer}`] },
      { opType: 'Identity', input: [`y${layer}`], output: [`x${layer + 1}`] },
    );
  }
  closeSync(data);
  writeFileSync(join(directory, 'large.onnx'), makeOnnxModel(graph));
}

export async function measureCommand(directory, args) {
  const row = { step: `passbook ${args.filter((argument) => !argument.includes('/')).join(' ')}` };
  const child = spawn(binaryPath, args, { cwd: directory, stdio: ['ignore', 'ignore', 'inherit'] });
  const pollTimer = setInterval(() => {
    row['peak MB'] = readPeakMegabytes(child) ?? row['peak MB'];
  }, 10);
  row.ms = await measureMilliseconds(async () => {
    if ((await once(child, 'exit'))[0]) throw new Error(`${row.step} failed`);
  });
  clearInterval(pollTimer);
  return row;
}

export default async function measureMemory() {
  const directory = mkdtempSync(join(scratchDirectory, 'memory-'));
  writeModel(directory);
  const job = ['run', 'large.onnx', '-p', 'simplify', '-o', 'out.onnx'];
  const rows = [await measureCommand(directory, job), await measureCommand(directory, ['check'])];
  rmSync(join(directory, 'passbook.db'));
  await runWithServer(async (server) => {
    const client = await measureCommand(directory, [...job, '--url', server.url]);
    rows.push(client, { step: 'the server, during that', 'peak MB': readPeakMegabytes(server.process) });
  });
  rmSync(directory, { recursive: true });
  return rows;
}
