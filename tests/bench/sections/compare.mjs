// Times `compare` against the manual equivalent: exporting both versions and running each in onnxruntime-node.
import { makeTensor } from '../../support/graphs.mjs';
import { createFeed, runModel } from '../../support/runtime.mjs';
import { measureMilliseconds, measureMinimum, runWithServer, saveModel, uploadModel } from '../harness.mjs';
import { makeLargeWeightsModel, makeResnet, makeTransformer } from '../models.mjs';

const models = {
  'transformer, 2,000 nodes': [() => makeTransformer(2000, 32), ['batch', 'sequence', 32]],
  'transformer, 20,000 nodes': [() => makeTransformer(20000, 8), ['batch', 'sequence', 8]],
  'ResNet, 16 blocks': [() => makeResnet(16, 64), ['batch', 64, 32, 32]],
  '200 MB of weights': [() => makeLargeWeightsModel(200), ['batch', 1024]],
};

async function measureComparison(server, model, shape) {
  await uploadModel(server, saveModel('compared', model));
  await server.runPasses('g', 'simplify');
  const requestComparison = () => server.requestJson('POST', '/v1/graphs/g/compare', {});
  const feeds = (await requestComparison()).samples.map((sizes) =>
    createFeed({ inputs: [makeTensor('x', shape)] }, sizes),
  );
  const runBothVersions = async () => {
    for (const version of [1, 2]) await runModel(await server.exportGraph('g', 'onnx', version), ...feeds);
  };
  const [builtIn, manual] = [
    await measureMinimum(3, () => measureMilliseconds(requestComparison)),
    await measureMinimum(3, () => measureMilliseconds(runBothVersions)),
  ];
  return { 'compare ms': builtIn, 'by hand ms': manual, ratio: builtIn / manual };
}

export default async () => {
  const rows = [];
  for (const [model, [makeModel, shape]] of Object.entries(models))
    rows.push({ model, ...(await runWithServer((server) => measureComparison(server, makeModel(), shape))) });
  return rows;
};
