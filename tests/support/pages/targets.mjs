// Checks that the static decoder of docs/targets.md generates the logits of the original, step by step.
import { spawnSync } from 'node:child_process';
import { join } from 'node:path';
import { assertSameOutputs, ort, runModel } from '../runtime.mjs';
import { binaryPath } from '../server.mjs';

export default async function checkDecoder(directory) {
  spawnSync(binaryPath, ['export', 'decoder', '--version', '1', '-o', 'original.onnx'], { cwd: directory });
  const makeCache = (length) => new ort.Tensor('float32', new Float32Array(2 * length), [1, 1, length, 2]);
  const makeIndex = (value, shape) => new ort.Tensor('int64', [BigInt(value)], shape);
  let results = [0, 4].map((length) => ({ 'present.0.key': makeCache(length), 'present.0.value': makeCache(length) }));
  for (const [position, token] of [2, 0, 1, 2].entries()) {
    const runStep = async (file, i) => {
      const feed = {
        input_ids: makeIndex(token, [1, 1]),
        position_ids: makeIndex(position, [1, 1]),
        position: makeIndex(position, []),
        'past.0.key': results[i]['present.0.key'],
        'past.0.value': results[i]['present.0.value'],
      };
      return (await runModel(join(directory, file), feed))[0];
    };
    results = await Promise.all(['original.onnx', 'decoder.onnx'].map(runStep));
    assertSameOutputs({ logits: results[1].logits }, { logits: results[0].logits });
  }
}
