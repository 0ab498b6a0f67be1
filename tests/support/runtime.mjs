// Runs models in ONNX Runtime, the reference for every rewrite.
import assert from 'node:assert/strict';
import { countElements, Random } from './graphs.mjs';

process.env.ORT_DISABLE_TELEMETRY = '1';
export const ort = (await import('onnxruntime-node')).default;

const arrayGenerators = {
  float32: (random, length) => Float32Array.from(random.nextFloats(length, -2, 2)),
  float64: (random, length) => Float64Array.from(random.nextFloats(length, -2, 2)),
  int32: (random, length) => Int32Array.from(random.nextFloats(length, 1, 9)),
  int64: (random, length) => BigInt64Array.from(random.nextFloats(length, 1, 4), (value) => BigInt(Math.floor(value))),
  bool: (random, length) => Uint8Array.from(random.nextFloats(length, 0, 2)),
};

// Returns inputs for a JSON graph. `sizes` maps symbols to values; the default is 3.
export function createFeed(graph, sizes = {}, seed = 1) {
  const random = new Random(seed);
  const entries = graph.inputs.map(({ name, dtype, shape }) => {
    const dims = shape.map((size, axis) => (typeof size === 'number' ? size : (sizes[size ?? `${name}.${axis}`] ?? 3)));
    return [name, new ort.Tensor(dtype, arrayGenerators[dtype](random, countElements(dims)), dims)];
  });
  return Object.fromEntries(entries);
}

// `model` is bytes or a path.
export const openSession = (model) =>
  ort.InferenceSession.create(model, { graphOptimizationLevel: 'disabled', intraOpNumThreads: 1, logSeverityLevel: 4 });

// Resolves to the outputs for each feed.
export async function runModel(model, ...feeds) {
  const session = await openSession(model);
  const results = [];
  try {
    for (const feed of feeds)
      results.push(await session.run(Object.fromEntries(session.inputNames.map((name) => [name, feed[name]]))));
  } finally {
    await session.release();
  }
  return results;
}

// Floats may differ by `tolerance` times the maximum finite magnitude; other types must be equal.
export function assertSameOutputs(actual, expected, tolerance = 1e-4) {
  assert.deepEqual(Object.keys(actual), Object.keys(expected));
  for (const [name, expectedTensor] of Object.entries(expected)) {
    const actualTensor = actual[name];
    assert.deepEqual([name, actualTensor.type, actualTensor.dims], [name, expectedTensor.type, expectedTensor.dims]);
    const isFloat = expectedTensor.type === 'float32' || expectedTensor.type === 'float64';
    const absoluteTolerance = isFloat
      ? tolerance *
        expectedTensor.data.reduce((max, x) => (Number.isFinite(x) ? Math.max(max, Math.abs(x)) : max), 1e-2)
      : 0;
    const mismatchIndex = expectedTensor.data.findIndex(
      (x, i) =>
        !Object.is(x, actualTensor.data[i]) && !(isFloat && Math.abs(x - actualTensor.data[i]) <= absoluteTolerance),
    );
    assert.equal(
      mismatchIndex,
      -1,
      `${name}[${mismatchIndex}] is ${actualTensor.data[mismatchIndex]}, expected ${expectedTensor.data[mismatchIndex]}`,
    );
  }
}

// Checks that the head version gives the outputs of version 1.
export async function assertSameBehaviour(server, name, feeds) {
  const expected = await runModel(await server.exportGraph(name, 'onnx', 1), ...feeds);
  const actual = await runModel(await server.exportGraph(name), ...feeds);
  for (const [i, outputs] of actual.entries()) assertSameOutputs(outputs, expected[i]);
}

// Runs `pass` on a JSON graph, and checks the remaining operators and, unless `runs` is false, the outputs. Resolves
// to the graph's name and the pass's report.
export async function assertRewrite(server, pass, source, operators, { sizes = [{}], runs = true } = {}) {
  const name = await server.submitGraph(source);
  const [report] = (await server.runPasses(name, pass)).passes;
  assert.equal(await server.listOperators(name), operators, String(await server.exportGraph(name, 'text')));
  const feeds = runs ? sizes.flatMap((choice) => [1, 2, 3].map((seed) => createFeed(source, choice, seed))) : [];
  if (runs) await assertSameBehaviour(server, name, feeds);
  assert.equal(
    (await server.runPasses(name, pass)).passes[0].changed,
    false,
    `a second run of ${pass.name ?? pass} changed graph ${name}`,
  );
  return { name, report };
}
