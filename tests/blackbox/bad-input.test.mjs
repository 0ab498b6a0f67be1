import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { randomBytes } from 'node:crypto';
import { readFileSync, symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import { makeConstant, makeGraph, makeNode, makeTensor, Random } from '../support/graphs.mjs';
import { encodeField, listTestCases, makeOnnxModel, makeValueInfo } from '../support/onnx.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const x = [makeTensor('x', [2])];
const assertImportError = (body, detail, status = 400) =>
  server.assertError(status, detail, 'PUT', '/v1/graphs/bad', body);
const makeModelWithWeight = (fields) =>
  makeOnnxModel({
    initializer: [{ name: 'w', dataType: 1, dims: [2], ...fields }],
    output: [makeValueInfo('w', 1, [2])],
  });
const makeExternalDataModel = (location) =>
  makeModelWithWeight({ dataLocation: 1, externalData: [{ key: 'location', value: location }] });
const readSampleModel = (name) =>
  readFileSync(join(listTestCases().find((testCase) => testCase.name === name).directory, 'model.onnx'));

function createTarArchive(files, ...options) {
  for (const [name, contents] of Object.entries(files))
    if (contents) writeFileSync(join(server.directory, name), contents);
  return execFileSync('tar', ['c', ...options, ...Object.keys(files)], { cwd: server.directory, maxBuffer: 1 << 28 });
}

test('a model truncated at any byte is rejected', async () => {
  const completeModel = readSampleModel('test_if');
  for (let size = 1; size < completeModel.length; size++)
    await assertImportError(completeModel.subarray(0, size), /truncated/);
});

test('files that are not models are rejected', async () => {
  await assertImportError('version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n', /Git LFS pointer/);
  await assertImportError('', /empty/);
  await assertImportError('// a comment\n{}', /a JSON graph starts with/);
  await assertImportError('<!DOCTYPE html>', /HTML/);
  await assertImportError(Buffer.from('\ufeff{}', 'utf16le'), /UTF-16/);
  await assertImportError('{"nodes": [\n{"op" 1}]}', /line 2/);
});

test('external data that is missing, truncated or outside the bundle is rejected', async () => {
  await assertImportError(makeExternalDataModel('w.bin'), /"w.bin" is missing; send .* tar or zip/);
  await assertImportError(
    createTarArchive({ 'm.onnx': makeExternalDataModel('w.bin') }),
    /"w.bin" is missing from the bundle/,
  );
  await assertImportError(
    createTarArchive({ 'm.onnx': makeExternalDataModel('w.bin'), 'w.bin': 'abc' }),
    /has 3 bytes, too few/,
  );
  for (const path of ['../w.bin', join(server.directory, 'w.bin')])
    await assertImportError(createTarArchive({ 'm.onnx': makeExternalDataModel(path) }), /leaves/);
  await assertImportError(
    createTarArchive({ 'm.onnx': makeExternalDataModel('w.bin') }, '-P', '--transform', 's,^,../,'),
    /leaves the bundle/,
  );
  symlinkSync('w.bin', join(server.directory, 'link'));
  await assertImportError(createTarArchive({ 'm.onnx': makeExternalDataModel('link'), link: null }), /is a link/);
  await assertImportError(createTarArchive({ 'w.bin': 'abc' }), /exactly one .onnx/);
});

test('invalid graphs are rejected, and the error identifies the node or name', async () => {
  await assertImportError(
    makeGraph(x, [makeNode('a', 'Add', ['x', 'b']), makeNode('b', 'Relu', ['a'])], ['b']),
    /cycle: "a" -> "b" -> "a"/,
  );
  await assertImportError(
    makeGraph(x, [makeNode('a', 'Relu', ['x'], {}, { after: ['b'] }), makeNode('b', 'Relu', ['a'])], ['b']),
    /cycle/,
  );
  await assertImportError(makeGraph(x, [makeNode('a', 'Relu', ['ghost'])], ['a']), /node "a".*"ghost" is not defined/);
  await assertImportError(makeGraph(x, [], ['ghost']), /output "ghost" is not defined/);
  await assertImportError(
    makeGraph(x, [makeNode('a', 'Relu', ['x']), makeNode('a', 'Neg', ['x'])], ['a']),
    /"a".*defined twice/,
  );
  await assertImportError(
    makeGraph(x, [makeNode('a', 'Relu', ['x'], {}, { outputs: ['x'] })], ['x']),
    /"x" is defined twice/,
  );
  await assertImportError(makeGraph(x, [makeNode('a', 'Add', ['x'])], ['a']), /node "a".*input 1 is missing/);
  await assertImportError(
    makeGraph(x, [{ name: 'a', op: 'Relu', input: ['x'] }], ['a']),
    /node "a".*did you mean "inputs"/,
  );
});

test('payloads that do not match their shape are rejected', async () => {
  await assertImportError(makeModelWithWeight({ rawData: Buffer.alloc(7) }), /tensor "w".*7 bytes.*needs 8/);
  await assertImportError(makeModelWithWeight({ floatData: [1, 2, 3] }), /tensor "w".*12 bytes/);
  await assertImportError(makeModelWithWeight({ int64Data: [1] }), /field that is not valid for dtype float32/);
  await assertImportError(makeModelWithWeight({ dims: [2 ** 40, 2 ** 40] }), /too large/);
  await assertImportError(
    makeGraph([], [makeConstant('w', [1], [2])], ['w']),
    /node "w".*1 values, but its shape needs 2/,
  );
  await assertImportError(makeGraph([], [makeConstant('w', [300], [1], 'uint8')], ['w']), /fits uint8/);
});

test('requests with unknown or stale fields are rejected', async () => {
  const path = `/v1/graphs/${await server.submitGraph(makeGraph(x, [makeNode('a', 'Identity', ['x']), makeNode('b', 'Relu', ['a'])], ['b']))}`;
  const assertPassRequestError = (status, detail, body) =>
    server.assertError(status, detail, 'POST', `${path}/passes`, body);
  await assertPassRequestError(400, /unknown pass "dec"; did you mean "dce"/, {
    passes: ['eliminate-identity', 'dec'],
  });
  await assertPassRequestError(400, /unknown parameter "kep"; did you mean "keep"/, {
    passes: [{ name: 'cse', params: { kep: [] } }],
  });
  await assertPassRequestError(409, /expect_version is 7.*at version 1/, {
    passes: ['eliminate-identity'],
    expect_version: 7,
  });
  await server.assertError(409, /expect_version is 0/, 'PUT', `${path}?expect_version=0`, makeGraph(x, [], ['x']));
  await server.assertError(400, /did you mean "version"/, 'GET', `${path}/export?verison=1`);
  await server.assertError(404, /versions 1 to 1, not 2/, 'GET', `${path}/export?version=2`);
  await server.assertError(400, /not a valid name/, 'PUT', '/v1/graphs/a%00b', makeGraph(x, [], ['x']));
  await server.assertError(405, /does not accept the method POST/, 'POST', path, {});
});

test('sizes and nesting depths above the limits are rejected', async () => {
  let nested = encodeField(2, 'g');
  for (let depth = 0; depth < 200; depth++)
    nested = encodeField(1, encodeField(4, 'Op'), encodeField(5, encodeField(1, 'body'), encodeField(6, nested)));
  await assertImportError(
    Buffer.concat([encodeField(1, 8), encodeField(7, nested)]),
    /nested deeper than the limit of 100/,
    413,
  );
  await assertImportError(`{"inputs": ${'['.repeat(5000)}`, /depth/);
  await assertImportError(
    makeGraph([makeTensor('x', Array(65).fill(1))], [], ['x']),
    /has rank 65, over the limit of 64/,
  );
  await server.assertError(413, /limit of 16 MiB/, 'POST', '/v1/sql', undefined, { 'Content-Length': 17 << 20 });
  await server.assertError(413, /limit of 65536 MiB/, 'PUT', '/v1/graphs/bad', undefined, {
    'Content-Length': 2 ** 37,
  });
});

test('a large upload that fails at its end rolls back its weights', async () => {
  const large = makeModelWithWeight({ dims: [10 << 20], rawData: randomBytes(40 << 20) });
  await assertImportError(large.subarray(0, -3), /truncated/);
});

test('corrupted models are rejected or stored, and never crash the server', async () => {
  const random = new Random(7);
  const originals = [
    'test_loop11',
    'test_scan9_sum',
    'test_Conv2d',
    'test_sequence_model1',
    'test_mvn_expanded',
    'test_layer_normalization_2d_axis0_expanded',
  ].map(readSampleModel);
  for (let round = 0; round < 1500; round++) {
    const corrupted = Buffer.from(random.pickItem(originals));
    for (let left = random.nextInteger(1, 3); left > 0; left--)
      corrupted[random.nextInteger(0, corrupted.length - 1)] = random.nextInteger(0, random.pickItem([9, 255]));
    const { status, bytes } = await server.sendRequest('PUT', `/v1/graphs/damaged${round}`, corrupted);
    assert.ok(status < 500, `round ${round}: ${bytes}`);
    if (status >= 300) continue;
    const passes = ['cse', 'infer-shapes', 'simplify'];
    const run = await server.sendRequest('POST', `/v1/graphs/damaged${round}/passes`, { passes });
    // simplify can prove a type error that the corruption introduced, and then rejects the result.
    if (run.status >= 300) assert.match(String(run.bytes), /"status":422.*the result is not a valid graph/);
    await server.submitGraph(await server.exportGraph(`damaged${round}`, 'json'));
  }
});
