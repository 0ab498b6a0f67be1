// Each operator of the ONNX test data, lowered with unknown sizes. The executor infers shapes without the data on the device,
// so a result is correct only if every input that determines a shape was copied to the host.
import assert from 'node:assert/strict';
import { existsSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import { NUMPY_TYPES } from '../support/mpi.mjs';
import { decodeModel, encodeModel, getTensorPayload, listTestCases, TensorProto } from '../support/onnx.mjs';
import { Planner } from '../support/plans.mjs';
import { ort, runModel } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';

const planner = new Planner(startSharedServer());
const dtypes = { 1: 'float32', 2: 'uint8', 3: 'int8', 6: 'int32', 7: 'int64', 9: 'bool', 11: 'float64' };
const getDtype = ({ type }) => dtypes[type.tensorType?.elemType];
// These operators have random results, reject placeholder data or take sequences.
const unsupportedOperators = /bernoulli|training|seq|optional|16_|float16|expanded/i;

function loadFeed(directory, inputs) {
  const entries = inputs.map((input, i) => {
    const file = readFileSync(join(directory, 'test_data_set_0', `input_${i}.pb`));
    const stored = TensorProto.toObject(TensorProto.decode(file), { longs: String, arrays: true });
    const data = new NUMPY_TYPES[getDtype(input)][1](Uint8Array.from(getTensorPayload(stored)).buffer);
    return [input.name, new ort.Tensor(getDtype(input), data, stored.dims.map(Number))];
  });
  return Object.fromEntries(entries);
}

// Unless PASSBOOK_SEEDS is set, yields one case of each operator that has several inputs, a body or a data-dependent
// size.
function* loadTestCases() {
  const seen = new Set();
  for (const { name, directory } of listTestCases()) {
    if (
      unsupportedOperators.test(name) ||
      !directory.includes('/node/') ||
      !existsSync(join(directory, 'test_data_set_0'))
    )
      continue;
    const model = decodeModel(readFileSync(join(directory, 'model.onnx')));
    const { input, output, node } = model.graph;
    const isRepresentative =
      input.some((port) => getDtype(port) !== 'float32') || output.some((port) => getDtype(port) === 'int64');
    if (![...input, ...output].every(getDtype)) continue;
    if (!process.env.PASSBOOK_SEEDS && (!isRepresentative || seen.has(node[0].opType))) continue;
    seen.add(node[0].opType);
    for (const { type } of [...input, ...output]) type.tensorType.shape?.dim.fill({});
    yield { name, bytes: encodeModel(model), feeds: [loadFeed(directory, input)] };
  }
}

test('plans of single operators match the outputs of ONNX Runtime', async () => {
  const mismatches = [];
  let verifiedCount = 0;
  for (const { name, bytes, feeds } of loadTestCases()) {
    const canRun = await runModel(bytes, ...feeds).catch(() => false);
    if (canRun)
      await planner.assertPlanOutputs(bytes, { feeds, orders: 1 }).then(
        () => verifiedCount++,
        (error) => mismatches.push(`${name}: ${error.message}`),
      );
  }
  assert.deepEqual(mismatches, []);
  assert.ok(verifiedCount > 40, `only ${verifiedCount} plans ran`);
});
