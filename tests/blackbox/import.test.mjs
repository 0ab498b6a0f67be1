// Gzipped files, and constants that a file defines more than once.
import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { mkdtempSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import { gzipSync } from 'node:zlib';
import { makeGraph, makeNode, makeTensor, makeWeights } from '../support/graphs.mjs';
import { decodeModel, encodeField, makeOnnxModel, makeValueInfo } from '../support/onnx.mjs';
import { assertSameOutputs, createFeed, runModel } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const source = makeGraph(
  [makeTensor('x', [1, 64])],
  [makeWeights('w', [64, 64]), makeNode('y', 'MatMul', ['x', 'w'])],
  ['y'],
);
const assertImportError = (bytes, detail, status = 400) =>
  server.assertError(status, detail, 'PUT', '/v1/graphs/bad', bytes);
const flipBit = (bytes, index) => Buffer.from(bytes.with(index, bytes.at(index) ^ 4));

// Resolves to the model's ONNX export, and to its file in each format that can be gzipped.
async function exportFiles() {
  const name = await server.submitGraph(source);
  const files = await Promise.all(['onnx', 'json', 'bundle'].map((format) => server.exportGraph(name, format)));
  return { expected: files[0], files };
}

test('a gzipped model or tar is read, also with several members or zero padding', async () => {
  const { expected, files } = await exportFiles();
  for (const file of files) {
    const twoMembers = Buffer.concat([gzipSync(file.subarray(0, 100)), gzipSync(file.subarray(100))]);
    for (const bytes of [gzipSync(file), twoMembers, Buffer.concat([gzipSync(file), Buffer.alloc(700)])])
      assert.deepEqual(await server.exportGraph(await server.submitGraph(bytes)), expected);
  }
});

test('a gzip stream with an incorrect checksum or length, or a truncated one, is rejected', async () => {
  for (const file of (await exportFiles()).files) {
    // At level 0 a flipped bit changes one byte of the contents, and only the CRC shows it.
    const stored = gzipSync(file, { level: 0 });
    for (const index of [stored.length >> 1, -8])
      await assertImportError(flipBit(stored, index), /the gzip stream is corrupt: its CRC-32 does not match/);
    await assertImportError(flipBit(stored, -1), /the gzip stream is corrupt: incorrect length/);
    await assertImportError(Buffer.concat([stored, Buffer.from('garbage')]), /the gzip stream is corrupt/);
    for (const size of [5, 200, stored.length >> 1, -8, -1])
      await assertImportError(stored.subarray(0, size), /the gzip stream is truncated/);
  }
});

test('the checksum is verified also far beyond the end of a tar', async () => {
  const tar = (await exportFiles()).files[2];
  await assertImportError(flipBit(gzipSync(Buffer.concat([tar, Buffer.alloc(1 << 20)])), -8), /CRC-32/);
});

test('the limits and the format checks apply to the decompressed bytes', async () => {
  const threeGibibyteGraph = Buffer.from([0x3a, 0x80, 0x80, 0x80, 0x80, 0x0c]);
  await assertImportError(gzipSync(Buffer.concat([encodeField(1, 8), threeGibibyteGraph])), /limit of 2 GB/, 413);
  await assertImportError(gzipSync(''), /the file is empty/);
  await assertImportError(gzipSync('<html>'), /HTML/);
});

test('the command line finds external data beside a gzipped model, locally and for a server', async () => {
  const { expected, files } = await exportFiles();
  const directory = mkdtempSync(join(server.directory, 'gzip-'));
  execFileSync('tar', ['x', '-C', directory], { input: files[2] });
  const path = join(directory, 'model.onnx.gz');
  writeFileSync(path, gzipSync(readFileSync(join(directory, 'model.onnx'))));
  for (const [name, ...options] of [
    ['local', '--db', server.db],
    ['remote', '--url', server.url],
  ]) {
    const { status, stderr } = server.runCli('submit', path, '--name', name, ...options);
    assert.equal(status, 0, stderr);
    assert.deepEqual(await server.exportGraph(name), expected);
  }
});

const createTensor = (value, overrides) => ({ dataType: 1, dims: [1], floatData: [value], ...overrides });
const createInitializer = (value, overrides) => createTensor(value, { name: 'c', ...overrides });
const createConstant = (value) => ({
  opType: 'Constant',
  output: ['c'],
  attribute: [{ name: 'value', type: 4, t: createTensor(value) }],
});
const createModel = ({ constants = [], initializer = [], input = [] }) =>
  makeOnnxModel({
    node: [
      ...constants.slice(0, 1),
      { opType: 'Mul', input: ['x', 'c'], output: ['a'] },
      ...constants.slice(1),
      { opType: 'Add', input: ['a', 'c'], output: ['y'] },
    ],
    initializer,
    input: [makeValueInfo('x', 1, [4]), ...input],
    output: [makeValueInfo('y', 1, [4])],
  });

test('equal constants with one name are merged, and the outputs match ONNX Runtime', async () => {
  const feed = createFeed({ inputs: [makeTensor('x', [4])] });
  const rawInitializer = createInitializer(2, { floatData: [], rawData: Buffer.from(Float32Array.of(2).buffer) });
  for (const definitions of [
    { constants: [2, 2, 2].map(createConstant) },
    { initializer: [createInitializer(2), rawInitializer] },
    { initializer: [createInitializer(2)], constants: [createConstant(2)] },
    { initializer: [createInitializer(2), createInitializer(2)], input: [makeValueInfo('c', 1, [1])] },
  ]) {
    const original = createModel(definitions);
    const exported = await server.exportGraph(await server.submitGraph(original));
    const { initializer, node: nodes, input } = decodeModel(exported).graph;
    assert.deepEqual([initializer.length + nodes.length, input.length], [3, definitions.input ? 2 : 1]);
    assertSameOutputs((await runModel(exported, feed))[0], (await runModel(original, feed))[0]);
  }
});

test('constants with one name that differ in value, sign of zero or shape are rejected', async () => {
  for (const definitions of [
    { constants: [2, 3].map(createConstant) },
    { constants: [0, -0].map(createConstant) },
    { initializer: [createInitializer(2), createInitializer(2, { dims: [] })] },
    { initializer: [createInitializer(2)], constants: [createConstant(3)] },
  ])
    await assertImportError(createModel(definitions), /the constant "c" is defined twice, with different/);
  await assertImportError(
    createModel({ constants: [createConstant(2)], input: [makeValueInfo('c', 1, [1])] }),
    /"c" is defined twice/,
  );
});
