import { measureScaling, uploadModel } from '../harness.mjs';
import { makeResnet } from '../models.mjs';

const makeShardSteps = (params) => ({
  submit: uploadModel,
  shard: (server) => server.runPasses('g', { name: 'shard', params }),
});
const addTimeRatio = (model, rows) =>
  rows.map((row) => ({ model, ...row, 'shard / submit': row['shard ms'] / row['submit ms'] }));

export default async () => [
  ...addTimeRatio('transformer, N', await measureScaling(makeShardSteps({ devices: 4, cut: 'N' }))),
  ...addTimeRatio('transformer, tensor', await measureScaling(makeShardSteps({ devices: 4, cut: 'tensor' }))),
  ...addTimeRatio(
    'resnet, H',
    await measureScaling(makeShardSteps({ devices: 4, cut: 'H' }), (nodes) => makeResnet(nodes / 17, 2)),
  ),
];
