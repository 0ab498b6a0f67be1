// Converts every model of ONNX's test data to several opsets. Each result gives the recorded outputs, or is refused.
import assert from 'node:assert/strict';
import { existsSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import { decodeModel, getTensorPayload, listTestCases, TensorProto } from '../support/onnx.mjs';
import { assertSameOutputs, openSession, ort } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const NEWEST_OPSET = 27;
// The lower bounds on the share of converted models, among those that the runtime can check.
const MIN_COVERAGE = { 11: 0.9, 13: 0.95, 17: 0.99, 21: 0.99, newest: 0.98 };

const dtypes = {
  1: ['float32', Float32Array],
  2: ['uint8', Uint8Array],
  3: ['int8', Int8Array],
  4: ['uint16', Uint16Array],
  5: ['int16', Int16Array],
  6: ['int32', Int32Array],
  7: ['int64', BigInt64Array],
  9: ['bool', Uint8Array],
  10: ['float16', globalThis.Float16Array ?? Uint16Array],
  11: ['float64', Float64Array],
  12: ['uint32', Uint32Array],
  13: ['uint64', BigUint64Array],
};

function readTensor(path) {
  const tensor = TensorProto.toObject(TensorProto.decode(readFileSync(path)), { longs: String, arrays: true });
  const dims = tensor.dims.map(Number);
  if (tensor.dataType === 8) return new ort.Tensor('string', tensor.stringData.map(String), dims);
  const [dtype, TypedArray] = dtypes[tensor.dataType];
  return new ort.Tensor(dtype, new TypedArray(Uint8Array.from(getTensorPayload(tensor)).buffer), dims);
}

async function assertRecordedOutputs(model, directory) {
  const readTensors = (names, prefix) =>
    Object.fromEntries(
      names.map((name, i) => [name, readTensor(join(directory, `test_data_set_0/${prefix}_${i}.pb`))]),
    );
  const session = await openSession(model);
  try {
    const outputs = await session.run(readTensors(session.inputNames, 'input'));
    assertSameOutputs(outputs, readTensors(session.outputNames, 'output'), 1e-3);
  } finally {
    await session.release();
  }
}

const getOpset = (model) => Number(decodeModel(model).opsetImport.find(({ domain }) => !domain)?.version);
const resolveToError = (promise) => promise.then(() => undefined).catch((error) => error);

// Resolves to the converted model, or to the reason for a refusal.
async function convertModel(model, opset) {
  const name = await server.submitGraph(model);
  const passes = [{ name: 'convert-opset', params: { opset } }];
  const { status, bytes } = await server.sendRequest('POST', `/v1/graphs/${name}/passes`, { passes });
  const response = JSON.parse(bytes);
  if (status === 200) return { converted: await server.exportGraph(name) };
  assert.equal(status, 422, response.detail);
  assert.match(response.detail, /cannot be converted to opset|only opsets 7 to 27 can be converted/);
  return { refusal: response.detail };
}

async function findNewestRuntimeOpset(cases) {
  const model = readFileSync(join(cases.find(({ name }) => name === 'test_relu').directory, 'model.onnx'));
  for (let opset = NEWEST_OPSET; ; opset--) {
    const { converted } = await convertModel(model, opset);
    if (!(await resolveToError(openSession(converted).then((session) => session.release())))) return opset;
  }
}

// Adds the results of one model to the counts in `rows`, and resolves to the descriptions of the wrong ones.
async function checkModel(t, { name, directory }, rows) {
  const model = readFileSync(join(directory, 'model.onnx'));
  const sourceOpset = getOpset(model);
  if (sourceOpset < 7) {
    assert.match((await convertModel(model, 13)).refusal, /only opsets 7 to 27/);
    for (const row of rows) row.tooOld++;
    return [];
  }
  // The runtime lacks some operators, and its Node.js binding lacks sequences and optionals.
  const isCheckable = !(await resolveToError(assertRecordedOutputs(model, directory)));
  const wrong = [];
  for (const row of rows) {
    const { converted, refusal } = sourceOpset === row.opset ? {} : await convertModel(model, row.opset);
    if (refusal && process.env.PASSBOOK_LIST_REFUSALS) t.diagnostic(`${name}: ${refusal}`);
    const error = converted && isCheckable && (await resolveToError(assertRecordedOutputs(converted, directory)));
    if (error) wrong.push(`${name} in opset ${row.opset}: ${error.message.slice(0, 300)}`);
    else row[refusal ? 'refused' : isCheckable ? 'correct' : 'unchecked']++;
  }
  return wrong;
}

test('each test model of ONNX gives its recorded outputs in each opset, or is refused', async (t) => {
  const cases = listTestCases().filter(({ directory }) => existsSync(join(directory, 'test_data_set_0')));
  const newestOpset = await findNewestRuntimeOpset(cases);
  const rows = Object.entries(MIN_COVERAGE).map(([key, minCoverage]) => {
    const opset = key === 'newest' ? newestOpset : Number(key);
    return { opset, minCoverage, correct: 0, refused: 0, tooOld: 0, unchecked: 0 };
  });
  const wrong = [];
  // The workers share one iterator, so that the runtime checks one model while the server commits another.
  const remaining = cases.values();
  const runWorker = async () => {
    for (const testCase of remaining) wrong.push(...(await checkModel(t, testCase, rows)));
  };
  await Promise.all(Array.from({ length: 4 }, runWorker));
  for (const row of rows) t.diagnostic(JSON.stringify(row));
  assert.deepEqual(wrong.sort(), []);
  for (const { opset, minCoverage, correct, refused } of rows)
    assert.ok(correct >= minCoverage * (correct + refused), `opset ${opset}: ${correct} correct, ${refused} refused`);
});
