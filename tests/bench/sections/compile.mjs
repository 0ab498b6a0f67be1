// Compiled decoders against their originals in ONNX Runtime's default mode, and the time to compile many kernels.
import assert from 'node:assert/strict';
import { compileGraph, runCompiledTasks } from '../../support/compiled.mjs';
import { makeDecoderFeed, makeOptimumDecoder } from '../../support/optimum-decoder.mjs';
import { measureMilliseconds, runWithServer, saveModel, uploadModel } from '../harness.mjs';
import { makeTransformer } from '../models.mjs';

const PASSES = ['simplify', { name: 'fuse', params: { target: 'cpu' } }];
const [PAST_LENGTH, ROUND_COUNT] = [16, 4];
const DECODERS = [
  { headCount: 8, headSize: 16, layerCount: 4, vocabularySize: 256, tokenCounts: [1, 32], runs: 100 },
  { headCount: 12, headSize: 64, layerCount: 4, vocabularySize: 4096, tokenCounts: [1, 128], runs: 6 },
];

async function compileModel(server, path) {
  await uploadModel(server, path);
  await server.runPasses('g', ...PASSES);
  let compiled;
  const milliseconds = await measureMilliseconds(() => {
    compiled = compileGraph(server, 'g');
  });
  const [kernels, distinct] = compiled.stdout.match(/\d+/g).map(Number);
  return { ...compiled, row: { kernels, distinct, 'compile ms': milliseconds } };
}

// Only one session exists at a time, since the idle threads of another would spin. Each time is the best of all rounds.
async function measureDecoder(server, decoder) {
  const original = saveModel('decoder', makeOptimumDecoder(decoder));
  const { model, library, row } = await compileModel(server, original);
  const feeds = decoder.tokenCounts.map((count) => makeDecoderFeed([...Array(count).keys()], PAST_LENGTH, decoder));
  return [1, 2].flatMap((threads) => {
    const variants = [{ model: original }, { model, library }];
    const tasks = variants.map((variant) => ({ ...variant, feeds, threads, optimize: true, runs: decoder.runs }));
    const results = runCompiledTasks(Array(ROUND_COUNT).fill(tasks).flat());
    return decoder.tokenCounts.map((tokens, feedIndex) => {
      const times = results.map((result) => result[feedIndex].ms ?? assert.fail(result[0].error));
      const [before, after] = [0, 1].map((variant) => Math.min(...times.filter((_, i) => i % 2 === variant)));
      const name = `decoder of width ${decoder.headCount * decoder.headSize}`;
      return {
        model: name,
        ...row,
        tokens,
        threads,
        'original ms': before,
        'compiled ms': after,
        speedup: before / after,
      };
    });
  });
}

export default async function measureCompile() {
  const rows = [];
  for (const decoder of DECODERS) rows.push(...(await runWithServer((server) => measureDecoder(server, decoder))));
  const deep = await runWithServer((server) => compileModel(server, saveModel('deep', makeTransformer(20_000, 8))));
  return [...rows, { model: 'transformer of 20,000 nodes', ...deep.row }];
}
