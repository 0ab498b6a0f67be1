// Compares compiled random kernels with the loop-nest interpreter, under AddressSanitizer.
import { test } from 'node:test';
import {
  compiledSkipReason,
  compileGraph,
  getOutputs,
  runCompiledTasks,
  SANITIZER_FLAGS,
  WARNING_FLAGS,
} from '../support/compiled.mjs';
import { createSymbolicFeed, interpretModel } from '../support/loop-nest.mjs';
import { createKernelModel } from '../support/random-kernel.mjs';
import { assertSameOutputs } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const FIRST_SEED = Number(process.env.PASSBOOK_FIRST_SEED ?? 1);
const SYMBOL_VALUES = [
  { n: 5, m: 9, p: 5 },
  { n: 3, m: 1, p: 1 },
  { n: 0, m: 2, p: 1 },
  { n: 1, m: 0, p: 1 },
];

async function assertInterpreterOutputs(kernelCount, flags, isSanitized) {
  const source = createKernelModel(Array.from({ length: kernelCount }, (_, i) => FIRST_SEED + i));
  const name = await server.submitGraph(source);
  const { model, library } = compileGraph(server, name, `${flags} ${WARNING_FLAGS}`);
  const graph = JSON.parse(await server.exportGraph(name, 'json'));
  const feeds = SYMBOL_VALUES.map((symbols, seed) => createSymbolicFeed(source, symbols, seed));
  const [results] = runCompiledTasks([{ model, library, feeds, threads: 2 }], { isSanitized });
  for (const [i, result] of results.entries())
    assertSameOutputs(getOutputs(result), interpretModel(graph, feeds[i], SYMBOL_VALUES[i], { hasNominalSizes: true }));
}

test('random kernels stay in bounds and match the interpreter', { skip: compiledSkipReason }, () =>
  assertInterpreterOutputs(25, SANITIZER_FLAGS, true),
);

test('vectorised random kernels match the interpreter', { skip: compiledSkipReason }, () =>
  assertInterpreterOutputs(5, '', false),
);
