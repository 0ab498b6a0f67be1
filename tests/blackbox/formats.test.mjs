import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { mkdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import { makeConstant, makeGraph, makeIfNode, makeNode, makeTensor, makeWeights } from '../support/graphs.mjs';
import {
  decodeModel,
  encodeField,
  listTestCases,
  makeOnnxModel,
  makeValueInfo,
  normalizeMessage,
} from '../support/onnx.mjs';
import { assertSameOutputs, createFeed, runModel } from '../support/runtime.mjs';
import { repositoryRoot, startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const readGoldenFile = (name) => readFileSync(join(repositoryRoot, 'tests/golden', name), 'utf8');

async function roundTripJson(name) {
  return server.exportGraph(await server.submitGraph(await server.exportGraph(name, 'json')));
}

test('every model of the ONNX test data round-trips, directly and through JSON', async () => {
  const cases = listTestCases();
  assert.ok(cases.length > 1000);
  for (const { name, directory } of cases) {
    const original = readFileSync(join(directory, 'model.onnx'));
    const stored = await server.submitGraph(original);
    const exported = await server.exportGraph(stored);
    assert.deepEqual(normalizeMessage(decodeModel(exported)), normalizeMessage(decodeModel(original)), name);
    assert.deepEqual(await roundTripJson(stored), exported, name);
  }
});

test('new fields, unknown fields and every dtype round-trip byte for byte, also after a restart', async () => {
  const encodeMetadataEntry = (number, key) => encodeField(number, encodeField(1, key), encodeField(2, `${key}-value`));
  const bits = [32, 8, 8, 16, 16, 32, 64, 0, 8, 16, 64, 32, 64, 64, 128, 16, 8, 8, 8, 8, 4, 4, 4, 8, 2, 2];
  const encodeInitializer = (dtype, size) => {
    const data = Buffer.from(Array.from({ length: Math.ceil((size * bits[dtype - 1]) / 8) }, (_, i) => 255 - i));
    const contents = dtype === 8 ? Array(size).fill(encodeField(6, Buffer.from([255, 0]))) : [encodeField(9, data)];
    return encodeField(
      5,
      encodeField(1, size),
      encodeField(2, dtype),
      encodeField(8, `w${dtype}x${size}`),
      ...contents,
      encodeField(12, 'doc'),
      encodeMetadataEntry(16, 't'),
    );
  };
  const tensorType = encodeField(
    1,
    encodeField(1, 1),
    encodeField(2, encodeField(1, encodeField(2, 'n'), encodeField(3, 'BATCH')), encodeField(1, '')),
  );
  const encodeValueInfo = (number, name, type) =>
    encodeField(
      number,
      encodeField(1, name),
      encodeField(2, type, encodeField(6, 'KIND')),
      encodeField(3, 'doc'),
      encodeMetadataEntry(4, 'v'),
    );
  const call = encodeField(
    1,
    encodeField(1, 'x'),
    encodeField(2, 'y'),
    encodeField(4, 'F'),
    encodeField(7, 'local'),
    encodeField(8, 'v2'),
    encodeMetadataEntry(9, 'n'),
    encodeField(10, encodeField(1, 'mesh')),
    encodeField(99, 7),
  );
  const sparse = encodeField(
    15,
    encodeField(1, encodeField(1, 1), encodeField(2, 2), encodeField(8, 's'), encodeField(9, 'a')),
    encodeField(2, encodeField(1, 1), encodeField(2, 7), encodeField(9, Buffer.alloc(8))),
    encodeField(3, 4),
  );
  const reference = encodeField(5, encodeField(1, 'alpha'), encodeField(20, 1), encodeField(21, 'slope'));
  const original = Buffer.concat([
    encodeField(1, 13),
    encodeField(
      7,
      call,
      encodeField(2, 'g'),
      ...bits.flatMap((_, i) => [encodeInitializer(i + 1, 3), encodeInitializer(i + 1, 11)]),
      sparse,
      encodeValueInfo(11, 'x', tensorType),
      encodeValueInfo(
        11,
        'm',
        encodeField(5, encodeField(1, 8), encodeField(2, encodeField(4, encodeField(1, tensorType)))),
      ),
      encodeValueInfo(12, 'y', tensorType),
      encodeMetadataEntry(16, 'g'),
    ),
    encodeField(8, encodeField(1, ''), encodeField(2, 25)),
    encodeField(6, 'doc'),
    encodeMetadataEntry(14, 'z'),
    encodeMetadataEntry(14, 'a'),
    encodeField(26, encodeField(1, 'mesh'), encodeField(2, 2)),
    encodeField(
      25,
      encodeField(1, 'F'),
      encodeField(4, 'a'),
      encodeField(5, 'b'),
      encodeField(7, encodeField(1, 'a'), encodeField(2, 'b'), encodeField(4, 'Elu'), reference),
      encodeField(9, encodeField(1, ''), encodeField(2, 25)),
      encodeField(10, 'local'),
      encodeField(11, encodeField(1, 'slope'), encodeField(3, 2), encodeField(20, 2)),
      encodeField(13, 'v2'),
      encodeMetadataEntry(14, 'f'),
    ),
  ]);
  const name = await server.submitGraph(original);
  assert.deepEqual(await server.exportGraph(name), original);
  assert.deepEqual(await roundTripJson(name), original);
  await server.stopProcess();
  await server.startProcess();
  assert.deepEqual(await server.exportGraph(name), original);
});

test('a JSON graph gives the same result with a BOM, CRLF and any order of keys', async () => {
  const text = readGoldenFile('nested.json');
  const reverseKeys = (value) =>
    value?.constructor === Object
      ? Object.fromEntries(
          Object.entries(value)
            .reverse()
            .map(([key, item]) => [key, reverseKeys(item)]),
        )
      : Array.isArray(value)
        ? value.map(reverseKeys)
        : value;
  const reformatted = `\ufeff${JSON.stringify(reverseKeys(JSON.parse(text)), null, '\t').replaceAll('\n', '\r\n')}`;
  assert.deepEqual(
    await server.exportGraph(await server.submitGraph(reformatted), 'json'),
    await server.exportGraph(await server.submitGraph(text), 'json'),
  );
});

test('integral numbers are parsed as the attribute type that the operator expects', async () => {
  const withDecimalPoint = readGoldenFile('nested.json').replace('"axis": 1', '"axis": 1.0');
  assert.equal(
    String(await server.exportGraph(await server.submitGraph(withDecimalPoint), 'text')),
    readGoldenFile('nested.txt'),
  );
});

test('the text form matches its golden file, and control edges survive JSON', async () => {
  const name = await server.submitGraph(readGoldenFile('nested.json'));
  assert.equal(String(await server.exportGraph(name, 'text')), readGoldenFile('nested.txt'));
  assert.equal(
    String(await server.exportGraph(await server.submitGraph(await server.exportGraph(name, 'json')), 'text')),
    readGoldenFile('nested.txt'),
  );
});

test('names are escaped in a drawing', async () => {
  const specialCharacterName = 'a"];evil[label="\\N &lt;b>\n\u001b[31m';
  const name = await server.submitGraph(
    makeGraph([makeTensor('x', [1])], [makeNode(specialCharacterName, 'Relu', ['x'])], [specialCharacterName]),
  );
  const drawn = JSON.parse(execFileSync('dot', ['-Tjson'], { input: await server.exportGraph(name, 'dot') }));
  assert.equal(drawn.objects.length, 3);
  assert.equal(drawn.objects[1]._ldraw_.at(-1).text, 'a"];evil[label="\\N &lt;b>\\n\\u001b[31m');
  assert.ok(!(await server.exportGraph(name, 'text')).includes('\u001b'));
});

test('external data is exported as a bundle, and imported from a tar, a gzipped tar or a zip', async () => {
  const makeSubgraph = (name) =>
    makeGraph(
      [],
      [makeWeights(`${name}.w`, [600]), makeNode(name, 'Add', ['y', `${name}.w`])],
      [makeTensor(name, [600])],
    );
  const source = makeGraph(
    [makeTensor('x', [600]), makeTensor('c', [], 'bool')],
    [
      makeWeights('w', [600]),
      makeNode('y', 'Mul', ['x', 'w']),
      makeIfNode('z', 'c', makeSubgraph('t'), makeSubgraph('e')),
    ],
    [makeTensor('z', [600])],
  );
  const name = await server.submitGraph(source);
  const directory = join(server.directory, 'bundle');
  mkdirSync(directory);
  execFileSync('tar', ['x', '-C', directory], { input: await server.exportGraph(name, 'bundle') });
  assert.ok(readFileSync(join(directory, 'model.onnx')).length < 1000);
  const feed = createFeed(source);
  assertSameOutputs(
    (await runModel(join(directory, 'model.onnx'), feed))[0],
    (await runModel(await server.exportGraph(name), feed))[0],
    0,
  );
  writeFileSync(join(directory, '._model.onnx'), 'left by macOS');
  for (const [program, ...args] of [
    ['tar', 'c', 'bundle'],
    ['tar', 'cz', '-C', 'bundle', '.'],
    ['zip', '-qr', '-', 'bundle'],
  ]) {
    const archiveBytes = execFileSync(program, args, { cwd: server.directory });
    assert.deepEqual(await server.exportGraph(await server.submitGraph(archiveBytes)), await server.exportGraph(name));
  }
});

test('a zip may have non-ASCII names', async () => {
  const original = makeOnnxModel({ input: [makeValueInfo('x', 1, [2])], output: [makeValueInfo('x', 1, [2])] });
  writeFileSync(join(server.directory, '模型.onnx'), original);
  const archiveBytes = execFileSync('zip', ['-q', '-', '模型.onnx'], { cwd: server.directory });
  archiveBytes[7] |= 0x08; // The UTF-8 name flag, which not every zip program sets.
  assert.deepEqual(
    await server.exportGraph(await server.submitGraph(archiveBytes)),
    await server.exportGraph(await server.submitGraph(original)),
  );
});

test('typed payload fields become the same tensors as raw data', async () => {
  const initializer = [
    { name: 'a', dataType: 3, dims: [2], int32Data: [-1, 2] },
    { name: 'b', dataType: 12, dims: [1], uint64Data: [4000000000] },
    { name: 'c', dataType: 11, dims: [1], doubleData: [-0] },
  ];
  const original = makeOnnxModel({ initializer, output: [makeValueInfo('a', 3, [2])] });
  assert.deepEqual(
    normalizeMessage(decodeModel(await server.exportGraph(await server.submitGraph(original)))),
    normalizeMessage(decodeModel(original)),
  );
});

test('equal contents have the same ETag, and a matching ETag gives 304', async () => {
  const source = makeGraph([], [makeConstant('w', [1, 2], [2])], ['w']);
  const [a, b] = [await server.submitGraph(source), await server.submitGraph(source)];
  const { etag } = (await server.sendRequest('GET', `/v1/graphs/${a}/export?format=json`)).headers;
  assert.equal(
    (await server.sendRequest('GET', `/v1/graphs/${b}/export?format=json`, undefined, { 'If-None-Match': etag }))
      .status,
    304,
  );
  assert.equal(`"${(await server.requestJson('GET', `/v1/graphs/${b}`)).content_hash}"`, etag);
});
