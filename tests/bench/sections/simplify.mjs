import { saveModel } from '../harness.mjs';
import { makeLargeWeightsModel, makeResnet, makeTransformer } from '../models.mjs';
import { compareOptimisers } from '../peers.mjs';

export default async () => [
  await compareOptimisers(saveModel('transformer', makeTransformer(2000, 64))),
  await compareOptimisers(saveModel('resnet', makeResnet(16, 48))),
  await compareOptimisers(saveModel('deep transformer', makeTransformer(22000, 16)), { runs: 3, isLarge: true }),
  await compareOptimisers(saveModel('440 MB of weights', makeLargeWeightsModel(440)), { runs: 3, isLarge: true }),
];
