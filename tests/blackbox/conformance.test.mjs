// Compares shape inference and constant folding with the expected outputs in the ONNX test data.
import assert from 'node:assert/strict';
import { existsSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import { decodeModel, encodeModel, getTensorPayload, listTestCases, TensorProto } from '../support/onnx.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const dtypes =
  ', float32, uint8, int8, uint16, int16, int32, int64, string, bool, float16, float64, uint32, uint64'.split(', ');
const readTensor = (path) =>
  TensorProto.toObject(TensorProto.decode(readFileSync(path)), { longs: String, arrays: true });

// Yields each case without the declared types of its outputs. With `feed`, its inputs are constants.
function* loadTestCases(feed) {
  for (const { name, directory } of listTestCases()) {
    const model = decodeModel(readFileSync(join(directory, 'model.onnx')));
    const getDataPath = (file) => join(directory, 'test_data_set_0', `${file}.pb`);
    const initializerNames = new Set(model.graph.initializer.map((tensor) => tensor.name));
    const inputs = model.graph.input.filter((input) => !initializerNames.has(input.name));
    const isTensor = ({ type }) => type.tensorType;
    const canEmbed = (input) => isTensor(input) && input.type.tensorType.elemType !== dtypes.indexOf('string');
    if (
      !existsSync(getDataPath('output_0')) ||
      !model.graph.output.every(isTensor) ||
      (feed && !inputs.every(canEmbed))
    )
      continue;
    const expected = model.graph.output.map((output, i) => ({
      ...readTensor(getDataPath(`output_${i}`)),
      name: output.name,
    }));
    model.graph.output = model.graph.output.map((output) => ({ name: output.name }));
    model.graph.valueInfo = [];
    if (feed) {
      model.graph.initializer.push(
        ...inputs.map((input, i) => ({ ...readTensor(getDataPath(`input_${i}`)), name: input.name })),
      );
      Object.assign(model, { irVersion: 8 }).graph.input = [];
    }
    yield { name, bytes: encodeModel(model), expected };
  }
}

for (const [feed, minFraction] of [
  [false, 0.73],
  [true, 0.82],
]) {
  test(`inferred types are never incorrect, given the inputs' ${feed ? 'values' : 'shapes'}`, async (t) => {
    const mismatches = [];
    let [outputs, complete] = [0, 0];
    for (const { name, bytes, expected } of loadTestCases(feed)) {
      const graph = await server.submitGraph(bytes);
      await server.runPasses(graph, 'infer-shapes');
      const query =
        "SELECT t.dtype, t.shape FROM nodes n JOIN edges e ON e.graph = n.graph AND e.dst = n.id JOIN tensors t ON t.graph = n.graph AND t.node = e.src AND t.port = e.src_port WHERE n.graph = ? AND n.op = 'NetOutput' AND n.scope = 1 ORDER BY e.dst_port";
      for (const [i, [dtype, text]] of (await server.querySql(query, graph)).entries()) {
        const [shape, expectedShape] = [JSON.parse(text), expected[i].dims.map(Number)];
        const isCompatible =
          !shape ||
          (shape.length === expectedShape.length &&
            shape.every((size, axis) => typeof size !== 'number' || size === expectedShape[axis]));
        if (
          !isCompatible ||
          (dtypes.includes(dtype) &&
            dtypes[expected[i].dataType] &&
            dtype !== dtypes[expected[i].dataType] &&
            !/BFLOAT16/.test(name))
        )
          mismatches.push(`${name}: ${dtype} ${text}, not ${expectedShape}`);
        outputs++;
        if (shape?.every((size) => typeof size === 'number')) complete++;
      }
    }
    t.diagnostic(`${complete} of ${outputs} outputs have a complete shape`);
    assert.deepEqual(mismatches, []);
    assert.ok(complete > minFraction * outputs);
  });
}

function hasSameValues(actual, expected) {
  const [a, b] = [getTensorPayload(actual), getTensorPayload(expected)];
  const Floats = { 1: Float32Array, 11: Float64Array }[expected.dataType];
  if (!Floats || a.length !== b.length) return a.equals(b);
  const [x, y] = [a, b].map((bytes) => new Floats(Uint8Array.from(bytes).buffer));
  return y.every((value, i) => Object.is(value, x[i]) || Math.abs(value - x[i]) <= 1e-6 + 1e-4 * Math.abs(value));
}

test('folded constants equal the expected outputs', async (t) => {
  const mismatches = [];
  let [outputs, folded] = [0, 0];
  // Debian's version of the data truncates to bfloat16 where the standard rounds, and uses 3.1415 for pi.
  for (const { name, bytes, expected } of [...loadTestCases(true)].filter(
    (testCase) => !/to_BFLOAT16|window.*expanded/.test(testCase.name),
  )) {
    const graph = await server.submitGraph(bytes);
    await server.runPasses(graph, 'fold-constants');
    const { node } = decodeModel(await server.exportGraph(graph)).graph;
    for (const expectedTensor of expected) {
      const actual = node.find(({ opType, output }) => opType === 'Constant' && output[0] === expectedTensor.name)
        ?.attribute[0].t;
      outputs++;
      if (actual) folded++;
      if (actual && (String(actual.dims) !== String(expectedTensor.dims) || !hasSameValues(actual, expectedTensor)))
        mismatches.push(name);
    }
  }
  t.diagnostic(`${folded} of ${outputs} outputs were folded`);
  assert.deepEqual(mismatches, []);
  assert.ok(folded > 500);
});
