// Runs an export in the format "parts" as a user would: the files in order, connected by tensor name.
import { execFileSync } from 'node:child_process';
import { mkdtempSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { assertSameOutputs, runModel } from './runtime.mjs';

// Checks that the parts give the outputs of version 1, and resolves to the manifest's list of parts.
export async function assertPartsOutputs(server, name, feed) {
  const directory = mkdtempSync(join(server.directory, 'parts-'));
  execFileSync('tar', ['x', '-C', directory], { input: await server.exportGraph(name, 'parts') });
  const { parts } = JSON.parse(readFileSync(join(directory, 'manifest.json')));
  const values = { ...feed };
  for (const { file } of parts) Object.assign(values, ...(await runModel(join(directory, file), values)));
  const [expected] = await runModel(await server.exportGraph(name, 'onnx', 1), feed);
  assertSameOutputs(Object.fromEntries(Object.keys(expected).map((key) => [key, values[key]])), expected);
  return parts;
}
