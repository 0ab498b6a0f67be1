// How local commands store weights: not at all with --db :memory:, and in exclusive transactions otherwise.
import assert from 'node:assert/strict';
import { execFileSync, spawn, spawnSync } from 'node:child_process';
import { createCipheriv } from 'node:crypto';
import { once } from 'node:events';
import {
  existsSync,
  mkdirSync,
  mkdtempSync,
  readdirSync,
  readFileSync,
  rmSync,
  statSync,
  writeFileSync,
} from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { after, test } from 'node:test';
import { gzipSync } from 'node:zlib';
import { Random } from '../support/graphs.mjs';
import { decodeModel, makeOnnxModel, makeValueInfo } from '../support/onnx.mjs';
import { binaryPath, startTestServer } from '../support/server.mjs';
import { runtimeSkipReason } from '../support/tools.mjs';

const rootDirectory = mkdtempSync(join(tmpdir(), 'passbook-test-'));
after(() => rmSync(rootDirectory, { recursive: true }));
const MEBIBYTE = 1 << 20;

// Returns finite float32 values that depend only on the arguments.
function makePayload(seed, size) {
  const payload = createCipheriv('aes-128-ctr', Buffer.alloc(16, seed), Buffer.alloc(16)).update(Buffer.alloc(size));
  for (let i = 3; i < size; i += 4) payload[i] = 0x3e;
  return payload;
}

// Returns a model with one output for each payload. `describePayload` gives the tensor's fields for it.
function makeModel(payloads, describePayload = (rawData) => ({ rawData })) {
  return makeOnnxModel({
    input: [makeValueInfo('x', 1, [1])],
    initializer: payloads.map((payload, i) => ({
      name: `w${i}`,
      dataType: 1,
      dims: [payload.length / 4],
      ...describePayload(payload, i),
    })),
    node: payloads.flatMap((_, i) => [
      { opType: 'Identity', input: ['x'], output: [`x${i}`] },
      { opType: 'Mul', input: [`x${i}`, `w${i}`], output: [`y${i}`] },
    ]),
    output: payloads.map((payload, i) => makeValueInfo(`y${i}`, 1, [payload.length / 4])),
  });
}

// A working directory with `files`, and with its own $TMPDIR.
class Workspace {
  directory = mkdtempSync(join(rootDirectory, 'case-'));
  options = { cwd: this.directory, env: { ...process.env, TMPDIR: join(this.directory, 'tmp') } };

  constructor(files) {
    mkdirSync(this.resolvePath('tmp'));
    for (const [name, contents] of Object.entries(files)) writeFileSync(this.resolvePath(name), contents);
  }

  resolvePath = (name) => join(this.directory, name);
  readFile = (name) => readFileSync(this.resolvePath(name));
  listFiles = () => readdirSync(this.directory, { recursive: true }).sort();

  runCommand(args, input) {
    const { status, stdout, stderr } = spawnSync(binaryPath, args, { ...this.options, input, encoding: 'utf8' });
    assert.equal(status, 0, stderr);
    return stdout;
  }

  // Checks that `run` prints and writes the same in memory as with a new database, and leaves no other file.
  assertSameAsStored(args, { outputs = ['out.onnx'], input } = {}) {
    const expectedFiles = [...this.listFiles(), ...outputs].sort();
    const report = this.runCommand(['run', ...args, '-o', outputs[0], '--db', ':memory:'], input);
    assert.deepEqual(this.listFiles(), expectedFiles);
    const contents = outputs.map(this.readFile);
    for (const name of outputs) rmSync(this.resolvePath(name));
    assert.equal(report, this.runCommand(['run', ...args, '-o', outputs[0], '--db', 'stored.db'], input));
    for (const [i, name] of outputs.entries()) assert.ok(contents[i].equals(this.readFile(name)), `${name} differs`);
    for (const name of [...outputs, 'stored.db']) rmSync(this.resolvePath(name));
  }
}

const smallModel = makeModel([makePayload(1, 100_000), makePayload(2, MEBIBYTE + 4), makePayload(1, 100_000)]);
// More than the 24 MiB that a graph keeps in memory, by several batches.
const largePayloads = Array.from({ length: 6 }, (_, i) => makePayload(i, 8 * MEBIBYTE + 4 * i));
const largeModel = makeModel(largePayloads);

test(':memory: gives the stored result for payloads of random sizes, with duplicates and near duplicates', () => {
  for (let seed = 1; seed <= 3; seed++) {
    const random = new Random(seed);
    const payloads = Array.from({ length: 8 }, () => {
      const size = random.pickItem([36, 2000, 65532, 65536, 98304, MEBIBYTE, MEBIBYTE + 4]);
      const payload = makePayload(random.nextInteger(1, 2), size);
      if (random.nextBoolean(0.3)) payload[size - 4] ^= 1;
      return payload;
    });
    const workspace = new Workspace({ 'in.onnx': makeModel(payloads) });
    workspace.assertSameAsStored(['in.onnx', '-p', 'simplify']);
    workspace.assertSameAsStored(['in.onnx', '-p', 'dce', '--external-data'], {
      outputs: ['out.onnx', 'out.onnx.data'],
    });
  }
});

test(':memory: reads a model from standard input, a gzip file and a bundle', () => {
  const workspace = new Workspace({ 'in.onnx': smallModel, 'in.onnx.gz': gzipSync(smallModel, { level: 1 }) });
  execFileSync('tar', ['cf', 'in.tar', 'in.onnx'], workspace.options);
  for (const name of ['in.onnx.gz', 'in.tar']) workspace.assertSameAsStored([name, '-p', 'simplify']);
  workspace.assertSameAsStored(['-', '-p', 'simplify'], { input: largeModel });
});

test(':memory: reads more data files than it keeps open', () => {
  const payloads = Array.from({ length: 140 }, (_, i) => makePayload(i, 65536));
  const model = makeModel(payloads, (_, i) => ({
    dataLocation: 1,
    externalData: [{ key: 'location', value: `w${i}.bin` }],
  }));
  const dataFiles = Object.fromEntries(payloads.map((payload, i) => [`w${i}.bin`, payload]));
  new Workspace({ 'in.onnx': model, ...dataFiles }).assertSameAsStored(['in.onnx', '-p', 'simplify'], {
    outputs: ['out.onnx', 'out.onnx.data'],
  });
});

test(':memory: replaces its input, with and without external data', () => {
  const workspace = new Workspace({ 'in.onnx': smallModel });
  const listPayloads = (model) => decodeModel(model).graph.initializer.map(({ rawData }) => rawData);
  for (const options of [[], ['--external-data'], []])
    workspace.runCommand(['run', 'in.onnx', '-p', 'dce', '-o', 'in.onnx', '--db', ':memory:', ...options]);
  assert.deepEqual(workspace.listFiles(), ['in.onnx', 'in.onnx.data', 'tmp']);
  workspace.runCommand(['submit', 'in.onnx']);
  workspace.runCommand(['export', 'in', '-o', 'out.onnx']);
  assert.deepEqual(listPayloads(workspace.readFile('out.onnx')), listPayloads(smallModel));
});

test(':memory: supports computed weights, SQL selections and the JSON format', () => {
  const workspace = new Workspace({ 'in.onnx': smallModel });
  const steps = [{ do: 'replace', select: { sql: "SELECT id FROM nodes WHERE op = 'Mul'" }, nodes: { op: 'Add' } }];
  workspace.assertSameAsStored(['in.onnx', '-p', 'simplify,edit', '--param', `steps=${JSON.stringify(steps)}`]);
  workspace.assertSameAsStored(['in.onnx', '-p', 'convert-precision', '--param', 'dtype=float16']);
  workspace.assertSameAsStored(['in.onnx', '-p', 'simplify'], { outputs: ['out.json'] });
});

test(':memory: verifies the result against the submitted version', { skip: runtimeSkipReason }, () => {
  new Workspace({ 'in.onnx': smallModel }).assertSameAsStored(['in.onnx', '-p', 'simplify', '--verify']);
});

test(':memory: rejects a truncated model, and the commands that need a file', () => {
  const workspace = new Workspace({ 'in.onnx': smallModel.subarray(0, MEBIBYTE) });
  for (const [args, message] of [
    [['run', 'in.onnx', '-p', 'simplify', '-o', 'out.onnx'], /truncated/],
    [['serve', '--listen', '127.0.0.1:0'], /needs a database file/],
    [['backup', 'copy.db'], /needs a database file/],
    [['export', 'in'], /no graph "in"/],
  ]) {
    const { status, stderr } = spawnSync(binaryPath, [...args, '--db', ':memory:'], workspace.options);
    assert.match(String(stderr), message);
    assert.equal(status, 2);
  }
  assert.deepEqual(workspace.listFiles(), ['in.onnx', 'tmp']);
});

test('the executable does not link the libraries that it loads on first use', () => {
  assert.doesNotMatch(String(execFileSync('ldd', [binaryPath])), /libcurl|libarchive|libmicrohttpd/);
});

function assertStoredIntact(workspace, db = 'passbook.db') {
  workspace.runCommand(['check', '--db', db]);
  workspace.runCommand(['export', 'in', '-o', 'out.onnx', '--db', db]);
  const { initializer } = decodeModel(workspace.readFile('out.onnx')).graph;
  assert.ok(largePayloads.every((payload, i) => payload.equals(initializer[i].rawData)));
}

test('a large submit writes its weights once, and leaves the database in WAL mode', () => {
  const workspace = new Workspace({ 'in.onnx': largeModel });
  // A shell's counters include those of the children that it has waited for.
  const script = '"$0" submit in.onnx && cat /proc/$$/io';
  const counters = String(execFileSync('sh', ['-c', script, binaryPath], workspace.options));
  // At most the first 24 MiB and the last batch go through the log, and are written twice.
  assert.ok(Number(counters.match(/wchar: (\d+)/)[1]) < largeModel.length + 32 * MEBIBYTE, counters);
  assert.equal(workspace.readFile('passbook.db')[18], 2);
  assertStoredIntact(workspace);
});

test('a large submit uses the log while a server has the database open', async (t) => {
  const server = await startTestServer(t);
  const workspace = new Workspace({ 'in.onnx': largeModel });
  workspace.runCommand(['submit', 'in.onnx', '--db', server.db]);
  assert.deepEqual(await server.querySql('SELECT name FROM graphs'), [['in']]);
  assertStoredIntact(workspace, server.db);
});

test('a large submit that fails stores no weights', () => {
  const workspace = new Workspace({ 'in.onnx': largeModel.subarray(0, -MEBIBYTE) });
  assert.equal(spawnSync(binaryPath, ['submit', 'in.onnx'], workspace.options).status, 2);
  assert.equal(workspace.runCommand(['sql', 'SELECT count(*) AS n FROM chunk_rows', '--csv']).match(/\d+/)[0], '0');
  workspace.runCommand(['check']);
});

// Returns once the exclusive transaction has extended the file, or the process has finished it.
function waitForExclusiveWrite(workspace, { pid }) {
  const isRunning = () => !readFileSync(`/proc/${pid}/stat`, 'utf8').includes(') Z ');
  const hasWritten = () =>
    existsSync(workspace.resolvePath('passbook.db-journal')) &&
    statSync(workspace.resolvePath('passbook.db')).size > 4 * MEBIBYTE;
  while (isRunning() && !hasWritten());
}

test('a kill during an exclusive transaction keeps the earlier versions, also for a read-only command', async () => {
  const workspace = new Workspace({ 'in.onnx': largeModel, 'small.onnx': smallModel });
  workspace.runCommand(['submit', 'small.onnx']);
  const child = spawn(binaryPath, ['submit', 'in.onnx'], workspace.options);
  waitForExclusiveWrite(workspace, child);
  child.kill('SIGKILL');
  await once(child, 'exit');
  workspace.runCommand(['backup', 'copy.db']);
  workspace.runCommand(['check', '--db', 'copy.db']);
  assert.match(workspace.runCommand(['list', '--db', 'copy.db']), /small/);
  workspace.runCommand(['submit', 'in.onnx']);
  assertStoredIntact(workspace);
});

test('a gc that starts during an exclusive transaction keeps its weights', async () => {
  const workspace = new Workspace({ 'in.onnx': largeModel });
  const child = spawn(binaryPath, ['submit', 'in.onnx'], workspace.options);
  waitForExclusiveWrite(workspace, child);
  workspace.runCommand(['gc']);
  assert.deepEqual(await once(child, 'exit'), [0, null]);
  assertStoredIntact(workspace);
});
