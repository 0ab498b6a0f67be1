import { makeOnnxModel, makeValueInfo } from '../../support/onnx.mjs';
import { measureScaling, uploadModel } from '../harness.mjs';

// One fusion group of all the nodes, in contrast to a transformer's many small groups.
function makeSingleGroupModel(nodes) {
  const node = Array.from({ length: nodes }, (_, i) => ({
    opType: i % 2 ? 'Tanh' : 'Add',
    input: i % 2 ? [`t${i}`] : [`t${i}`, 't0'],
    output: [`t${i + 1}`],
  }));
  return makeOnnxModel({
    node,
    input: [makeValueInfo('t0', 1, [2, 8])],
    output: [makeValueInfo(`t${nodes}`, 1, [2, 8])],
  });
}

const steps = {
  submit: uploadModel,
  fuse: (server) => server.runPasses('g', 'fuse'),
  unfold: (server) => server.runPasses('g', 'unfold'),
  export: (server) => server.exportGraph('g'),
};

export default async () => [
  ...(await measureScaling(steps)).map((row) => ({ model: 'transformer', ...row })),
  ...(await measureScaling(steps, makeSingleGroupModel)).map((row) => ({ model: 'one group', ...row })),
];
