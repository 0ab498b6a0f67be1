// Runs the models that the examples of docs/edit.md wrote.
import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { decodeModel } from '../onnx.mjs';
import { assertSameOutputs, createFeed, runModel } from '../runtime.mjs';

export default async function assertEditedModels(directory) {
  const feed = createFeed(JSON.parse(readFileSync(join(directory, 'examples/gated.json'))), { batch: 50 });
  const computeOutputs = async (file) => (await runModel(join(directory, file), feed))[0];
  const listOperators = (file) =>
    decodeModel(readFileSync(join(directory, file))).graph.node.map(({ opType }) => opType);
  const original = await computeOutputs('gated.onnx');
  for (const file of ['expanded.onnx', 'fused.onnx', 'deployed.onnx'])
    assertSameOutputs(await computeOutputs(file), original, 1e-6);
  assert.ok(!listOperators('expanded.onnx').includes('Gelu') && !listOperators('deployed.onnx').includes('Gelu'));
  assert.deepEqual(listOperators('fused.onnx'), ['MatMul', 'Gelu', 'QuickGelu', 'Gelu']);

  const { gate, ...others } = await computeOutputs('probed.onnx');
  const { hidden } = others;
  assertSameOutputs({ y: others.y }, original, 0);
  const sigmoid = { type: 'float32', dims: [50, 2], data: hidden.data.map((x) => 1 / (1 + Math.exp(-x))) };
  assertSameOutputs({ gate }, { gate: sigmoid }, 1e-6);
}
