import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import {
  closeSync,
  existsSync,
  ftruncateSync,
  mkdirSync,
  openSync,
  readFileSync,
  statSync,
  symlinkSync,
  writeFileSync,
  writeSync,
} from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import { makeGraph, makeNode, makeTensor, makeWeights } from '../support/graphs.mjs';
import { makeOnnxModel, makeValueInfo } from '../support/onnx.mjs';
import { assertSameOutputs, createFeed, runModel } from '../support/runtime.mjs';
import { binaryPath, startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const resolvePath = (name) => join(server.directory, name);
const source = makeGraph(
  [makeTensor('x', [400])],
  [makeWeights('w', [400]), makeNode('c', 'Identity', ['x']), makeNode('y', 'Mul', ['c', 'w'])],
  [makeTensor('y', [400])],
);

function assertCommandSucceeds(...args) {
  const { status, stdout, stderr } = server.runCli(...args);
  assert.equal(status, 0, stderr);
  return stdout;
}

for (const mode of ['file', 'server']) {
  test(`submit, passes and export work with external data, on a ${mode}`, async () => {
    const where = mode === 'file' ? ['--db', server.db] : ['--url', server.url];
    const name = await server.submitGraph(source);
    mkdirSync(resolvePath(mode));
    assertCommandSucceeds('export', name, '-o', `${mode}/my ${mode}.onnx`, '--external-data', ...where);
    assert.match(
      assertCommandSucceeds(
        'run',
        `${mode}/my ${mode}.onnx`,
        '-p',
        'eliminate-identity',
        '-o',
        `${mode}/out.onnx`,
        ...where,
      ),
      new RegExp(`my_${mode}: version 2`),
    );
    assert.equal(statSync(resolvePath(`${mode}/out.onnx.data`)).size, 1600);
    const feed = createFeed(source);
    assertSameOutputs(
      (await runModel(resolvePath(`${mode}/out.onnx`), feed))[0],
      (await runModel(await server.exportGraph(name), feed))[0],
    );
    assert.match(assertCommandSucceeds('history', `my_${mode}`, ...where), /2 {2}eliminate-identity +4 {2}tester/);
    assert.equal(await server.listOperators(`my_${mode}`), 'Mul');
  });
}

test('every subcommand prints its result as a table and as JSON', async () => {
  const name = await server.submitGraph(source);
  const subcommands = [
    ['run-pass', name, '-p', 'cse,eliminate-identity'],
    ['list'],
    ['show', name],
    ['node', name, '1'],
    ['diff', name],
    ['revert', name, '1'],
    ['runs'],
    ['runs', '1'],
    ['passes'],
    ['health'],
    ['openapi'],
    ['sql', 'SELECT ?', '5'],
  ];
  for (const args of subcommands) {
    assert.notEqual(assertCommandSucceeds(...args), '');
    assert.equal(typeof JSON.parse(assertCommandSucceeds(...args, '--json')), 'object');
  }
  assert.equal(assertCommandSucceeds('fork', name, 'twin', '--version', '2'), 'twin: version 1, 4 nodes\n');
  assert.equal(JSON.parse(assertCommandSucceeds('delete', 'twin', '--json')).graph, 'twin');
});

test('errors exit with status 2, name the cause, and escape terminal control characters', () => {
  writeFileSync(resolvePath('bad.json'), JSON.stringify(makeGraph([], [], ['\u001b[2J'])));
  const cases = [
    [['submit', 'bad.json'], /"\\u001b\[2J" is not defined/],
    [['submit', 'absent.onnx'], /cannot read absent.onnx/],
    [['histroy'], /did you mean "history"/],
    [['list', '--limt', '1'], /did you mean "limit"/],
    [['export', 'nothing', '-o', 'x.onnx'], /no graph "nothing"/],
  ];
  for (const [args, message] of cases) {
    const { status, stderr } = server.runCli(...args);
    assert.deepEqual([status, message.test(stderr)], [2, true], stderr);
  }
});

test('only a subcommand that writes creates a database', () => {
  const typo = ['--db', 'pasbook.db'];
  for (const args of [['list'], ['run-pass', 'g', '-p', 'dce'], ['check'], ['gc'], ['token', 'list']]) {
    const { status, stderr } = server.runCli(...args, ...typo);
    assert.deepEqual([status, /there is no database pasbook.db/.test(stderr)], [2, true], stderr);
  }
  assert.match(assertCommandSucceeds('passes', ...typo), /simplify/);
  assert.equal(existsSync(resolvePath('pasbook.db')), false);
  assertCommandSucceeds('save-pipeline', 'p', '-p', 'dce', ...typo);
  assertCommandSucceeds('list', ...typo);
});

test('CSV and JSON escape control characters on a terminal, and are unchanged in a pipe', async () => {
  const name = await server.submitGraph(source);
  assertCommandSucceeds('run-pass', name, '-p', 'eliminate-identity', '-m', '\u001b[2J\u009b');
  const query = `SELECT message FROM history WHERE graph = '${name}' AND version = 2`;
  const runOnTerminal = (args) =>
    String(execFileSync('script', ['-qec', `${binaryPath} ${args} --db ${server.db}`, '/dev/null']));
  assert.match(runOnTerminal(`sql --csv "${query}"`), /"message"\r\n"\\u001b\[2J\\u009b"\r\n/);
  assert.match(runOnTerminal(`history ${name} --json`), /"\\u001b\[2J\\u009b"/);
  assert.equal(assertCommandSucceeds('sql', '--csv', query), '"message"\r\n"\u001b[2J\u009b"\r\n');
});

const makeExternalTensor = (name, size, entries) => ({
  name,
  dataType: 2,
  dims: [size],
  dataLocation: 1,
  externalData: Object.entries(entries).map(([key, value]) => ({ key, value: String(value) })),
});

test("external data may not be a symbolic link out of the model's directory", () => {
  mkdirSync(resolvePath('download'));
  writeFileSync(resolvePath('secret'), 'abcd');
  symlinkSync('../secret', resolvePath('download/w.bin'));
  writeFileSync(
    resolvePath('download/m.onnx'),
    makeOnnxModel({ initializer: [makeExternalTensor('w', 4, { location: 'w.bin' })] }),
  );
  for (const where of [[], ['--url', server.url]])
    assert.match(server.runCli('submit', 'download/m.onnx', ...where).stderr, /leaves the model's directory/);
});

test('an export does not overwrite the database', async () => {
  const name = await server.submitGraph(source);
  for (const where of [[], ['--url', server.url]])
    assert.match(server.runCli('export', name, '-o', server.db, ...where).stderr, /is the database/);
  assertCommandSucceeds('check', name);
});

test('a model over 2 GB is rejected as a single file, and written with external data', async () => {
  const size = 1100 << 20;
  const data = openSync(resolvePath('huge.bin'), 'w');
  ftruncateSync(data, 2 * size);
  writeSync(data, 'end', 2 * size - 3);
  closeSync(data);
  const initializer = ['a', 'b'].map((name, i) =>
    makeExternalTensor(name, size, { location: 'huge.bin', offset: i * size, length: size }),
  );
  writeFileSync(resolvePath('huge.onnx'), makeOnnxModel({ initializer, output: [makeValueInfo('a', 2, [size])] }));
  assertCommandSucceeds('submit', 'huge.onnx');
  await server.assertError(413, /2 GB.*format=bundle/, 'GET', '/v1/graphs/huge/export');
  assertCommandSucceeds('export', 'huge', '-o', 'back.onnx');
  assert.equal(statSync(resolvePath('back.onnx.data')).size, 2 * size);
  assert.ok(readFileSync(resolvePath('back.onnx')).includes('back.onnx.data'));
  assert.equal(
    assertCommandSucceeds('submit', 'back.onnx', '--name', 'huge', '--url', server.url),
    'huge: no change from version 1\n',
  );
});

test('files with non-ASCII names get distinct graphs', () => {
  const graphs = ['模型.json', '网络.json'].map((file) => {
    writeFileSync(resolvePath(file), JSON.stringify(source));
    return JSON.parse(server.runCli('submit', file, '--json').stdout).graph;
  });
  assert.notEqual(graphs[0], graphs[1]);
});
