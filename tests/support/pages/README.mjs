import { join } from 'node:path';
import { makeTensor } from '../graphs.mjs';
import { assertSameOutputs, createFeed, runModel } from '../runtime.mjs';

export default async function assertSimplifiedModel(directory) {
  const feed = createFeed({ inputs: [makeTensor('x', [2, 3, 16])] });
  const [[actual], [expected]] = await Promise.all(
    ['simple.onnx', 'model.onnx'].map((file) => runModel(join(directory, file), feed)),
  );
  assertSameOutputs(actual, expected);
}
