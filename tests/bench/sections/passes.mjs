// Every pass, in milliseconds, over HTTP and with its commit.
import { runWithServer, uploadModel } from '../harness.mjs';
import { makeSingleNodeEdit, measureAcrossSettings, requireSteps } from '../settings.mjs';

const rule = {
  match: { name: 'y', op: 'Relu', inputs: ['x'] },
  replace: { name: 'y', op: 'Abs', inputs: ['x'] },
};
const pin = ['set-shape', { symbols: { batch: 4, sequence: 16 } }];

// Each pipeline starts from the submitted model, and may end with exports.
const chains = [
  [['infer-shapes'], ['eliminate-identity'], ['cse'], ['fold-constants'], ['dce']],
  [['convert-opset', { opset: 21 }]],
  [['simplify'], ['convert-opset', { opset: 23 }], ['fuse-attention']],
  [['legalize', { opset: 13, unsupported: ['Pow', 'Softmax'] }]],
  [['convert-precision', { dtype: 'float16' }]],
  [['simplify'], ['quantize', { mode: 'dynamic' }]],
  [['simplify'], ['shard', { devices: 2 }], ['merge-ranks']],
  [['partition', { unsupported: ['Softmax'], limits: { nodes: 50 } }], 'parts', ['inline']],
  [
    ['edit', makeSingleNodeEdit(0).params],
    ['rewrite', { rules: [rule] }],
    ['extract', { around: '/layers.15/*' }],
  ],
  [pin, ['simplify'], ['fuse'], ['unfold']],
  [['simplify'], ['fuse', { target: 'cpu' }]],
  [pin, ['simplify'], ['assign-streams', { streams: 3 }], ['lower'], ['schedule'], ['check-plan'], 'plan', 'trace'],
];

const steps = { submit: ({ server, path }) => uploadModel(server, path) };
for (const [i, chain] of chains.entries()) {
  steps[`(revert ${i})`] = ({ server, first }) =>
    server.requestBytes('POST', '/v1/graphs/g/revert', { version: first });
  for (const link of chain) {
    const [name, params] = [link].flat();
    if (typeof link === 'string') steps[`export as ${link}`] = ({ server }) => server.exportGraph('g', link);
    else {
      const label = params?.target ? `${name} for ${params.target}` : name;
      steps[label in steps ? `(${label} ${i})` : label] = ({ server }) => server.runPasses('g', { name, params });
    }
  }
}

export default async function measurePasses() {
  const { passes } = await runWithServer((server) => server.requestJson('GET', '/v1/passes'));
  requireSteps(
    steps,
    // The generated models have no KV cache.
    passes.map(({ name }) => name).filter((name) => name !== 'static-cache'),
  );
  return measureAcrossSettings('pass', steps);
}
