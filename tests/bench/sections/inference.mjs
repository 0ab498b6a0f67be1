// The inference time of simplified models in ONNX Runtime with its default optimisations, on one thread.
import { createFeed, ort } from '../../support/runtime.mjs';
import { measureMilliseconds, runWithServer, saveModel, uploadModel } from '../harness.mjs';
import { makeResnet, makeTransformer } from '../models.mjs';

const RUN_COUNT = 30;

async function compareInference(model, bytes, shape) {
  const path = saveModel(model, bytes);
  const simplified = await runWithServer(async (server) => {
    await uploadModel(server, path);
    await server.runPasses('g', 'simplify');
    return server.exportGraph('g');
  });
  const options = { intraOpNumThreads: 1, logSeverityLevel: 4 };
  const sessions = await Promise.all([bytes, simplified].map((file) => ort.InferenceSession.create(file, options)));
  const feed = createFeed({ inputs: [{ name: 'x', dtype: 'float32', shape }] });
  const times = [Infinity, Infinity];
  for (let run = 0; run < RUN_COUNT; run++)
    for (const [i, session] of sessions.entries())
      times[i] = Math.min(times[i], await measureMilliseconds(() => session.run(feed)));
  for (const session of sessions) await session.release();
  return { model, 'original ms': times[0], 'simplified ms': times[1], ratio: times[1] / times[0] };
}

export default async () => [
  await compareInference('transformer', makeTransformer(2000, 64), [1, 128, 64]),
  await compareInference('resnet', makeResnet(16, 48), [1, 48, 32, 32]),
];
