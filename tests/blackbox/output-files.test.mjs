// The effects of -o on the output file and adjacent files.
import assert from 'node:assert/strict';
import { execFileSync, spawn, spawnSync } from 'node:child_process';
import { once } from 'node:events';
import fs from 'node:fs';
import { basename, dirname, join } from 'node:path';
import { after, before, test } from 'node:test';
import { makeGraph, makeNode, makeTensor } from '../support/graphs.mjs';
import { binaryPath, Server } from '../support/server.mjs';

const server = new Server();
// LeakSanitizer cannot run under ptrace.
const tracedEnvironment = { ...process.env, ASAN_OPTIONS: 'detect_leaks=0' };

// The weights of both graphs have one size, so a mixed pair of files would load.
function createSource(operator, value) {
  const attrs = { value: { dtype: 'float32', shape: [400], values: Array(400).fill(value) } };
  const nodes = [
    { name: 'w', op: 'Const', attrs },
    makeNode('c', 'Identity', ['x']),
    makeNode('y', operator, ['c', 'w']),
  ];
  return makeGraph([makeTensor('x', [400])], nodes, [makeTensor('y', [400])]);
}

function assertCommandSucceeds(...args) {
  const result = server.runCli(...args);
  assert.equal(result.status, 0, result.stderr);
  return result;
}

function assertCommandFails(message, ...args) {
  const { status, stderr } = server.runCli(...args);
  assert.match(stderr, message);
  assert.equal(status, 2);
}

async function getContentHash(path) {
  assertCommandSucceeds('submit', path, '--name', 'probe');
  const { content_hash } = await server.requestJson('GET', '/v1/graphs/probe');
  return content_hash;
}

const listFiles = (path) => fs.readdirSync(dirname(path)).sort();
const getMode = (path) => fs.statSync(path).mode & 0o777;
const makePath = (name = 'm.onnx') => join(fs.mkdtempSync(join(server.directory, 'case-')), name);
const getSiblingPath = (path, name) => join(dirname(path), name);

function exportWithData(name, path = makePath()) {
  assertCommandSucceeds('export', name, '-o', path, '--external-data');
  return path;
}

// Exports the graph "new" over `path` with strace's fault injection.
function exportWithFaults(path, ...injections) {
  const options = injections.flatMap((injection) => ['-e', `inject=${injection}`]);
  const command = [binaryPath, 'export', 'new', '-o', path, '--external-data', '--db', server.db];
  const result = spawnSync('strace', ['-o', '/dev/null', ...options, ...command], { env: tracedEnvironment });
  assert.ifError(result.error);
  return result;
}

const hashes = {};
after(() => server.stopAndDeleteFiles());
before(async () => {
  await server.startProcess();
  await server.submitGraph(createSource('Mul', 2), 'old');
  await server.submitGraph(createSource('Add', 3), 'new');
  for (const name of ['old', 'new']) hashes[name] = await getContentHash(exportWithData(name));
  assert.notEqual(hashes.old, hashes.new);
});

test('SIGKILL or an I/O error at any step leaves the old or the new model', async () => {
  for (const injectedFault of ['signal=KILL', 'error=EIO']) {
    const outcomes = new Set();
    for (const syscall of ['linkat', '?rename,?renameat,?renameat2', 'fsync']) {
      for (let index = 1, status; status !== 0; index++) {
        const path = exportWithData('old');
        ({ status } = exportWithFaults(path, `${syscall}:${injectedFault}:when=${index}`));
        const hash = await getContentHash(path);
        assert.ok(hash === hashes.new || (status !== 0 && hash === hashes.old), `${syscall} ${injectedFault} ${index}`);
        if (status === 0) assert.deepEqual(listFiles(path), ['m.onnx', 'm.onnx.data']);
        else outcomes.add(hash);
      }
    }
    assert.equal(outcomes.size, 2);
  }
});

test('an interrupted or failed write leaves no partial file', async () => {
  const path = exportWithData('old');
  assert.equal(exportWithFaults(path, 'write:signal=KILL:when=2').signal, 'SIGKILL');
  assert.equal(exportWithFaults(path, 'fsync:signal=TERM').signal, 'SIGTERM');
  assert.equal(exportWithFaults(path, 'write:error=ENOSPC:when=2').status, 2);
  assert.deepEqual([listFiles(path), await getContentHash(path)], [['m.onnx', 'm.onnx.data'], hashes.old]);
  assert.equal(exportWithFaults(path, 'linkat:signal=TERM:when=2').signal, 'SIGTERM');
  assert.deepEqual([listFiles(path), await getContentHash(path)], [['m.onnx', 'm.onnx.data'], hashes.new]);
});

test('SIGTERM during a backup leaves no partial file', () => {
  const path = makePath('copy.db');
  const args = ['-o', '/dev/null', '-e', 'inject=fsync:signal=TERM', binaryPath, 'backup', path, '--db', server.db];
  assert.equal(spawnSync('strace', args, { env: tracedEnvironment }).signal, 'SIGTERM');
  assert.deepEqual(listFiles(path), []);
});

test('a file system without hard links gets the same files', async () => {
  const path = exportWithData('old');
  assert.equal(exportWithFaults(path, 'linkat:error=EPERM').status, 0);
  assert.deepEqual([listFiles(path), await getContentHash(path)], [['m.onnx', 'm.onnx.data'], hashes.new]);
});

test('concurrent exports to one path leave one of their models', async () => {
  const path = exportWithData('old');
  const children = ['old', 'new', 'old', 'new'].map((name) =>
    spawn(binaryPath, ['export', name, '-o', path, '--external-data', '--db', server.db], { stdio: 'ignore' }),
  );
  for (const [status] of await Promise.all(children.map((child) => once(child, 'exit')))) assert.equal(status, 0);
  assert.ok(Object.values(hashes).includes(await getContentHash(path)));
});

for (const mode of ['--db', '--url']) {
  test(`the external data of the input or of another model is not replaced, with ${mode}`, async () => {
    const target = [mode, mode === '--db' ? server.db : server.url];
    for (const duplicateFile of [fs.renameSync, fs.copyFileSync, fs.linkSync]) {
      const path = exportWithData('old');
      const original = getSiblingPath(path, 'original');
      duplicateFile(path, original);
      assert.match(
        assertCommandSucceeds('export', 'new', '-o', path, '--external-data', ...target).stderr,
        /is m\.onnx\.1\.data/,
      );
      assert.equal(await getContentHash(path), hashes.new);
      assertCommandSucceeds('run', original, '-p', 'simplify', '-o', path, ...target);
      assert.deepEqual(listFiles(path), ['m.onnx', 'm.onnx.1.data', 'm.onnx.data', 'original']);
      assertCommandFails(/is the external data of a model/, 'export', 'new', '-o', `${path}.data`, ...target);
      assert.equal(await getContentHash(original), hashes.old);
    }
  });
}

test('an input in another directory keeps its external data', async () => {
  const path = exportWithData('old');
  const input = makePath();
  fs.linkSync(`${path}.data`, `${input}.data`);
  fs.copyFileSync(path, input);
  assertCommandFails(/is the external data of a model/, 'run', input, '-p', 'simplify', '-o', `${input}.data`);
  assertCommandSucceeds('run', input, '-p', 'simplify', '-o', path);
  assert.equal(await getContentHash(input), hashes.old);
});

test('an in-place run keeps the file names, and a single-file export removes the superseded data', () => {
  const path = exportWithData('old');
  fs.symlinkSync('m.onnx', getSiblingPath(path, 'latest.onnx'));
  assertCommandSucceeds('run', path, '-p', 'simplify', '-o', path);
  assert.deepEqual(listFiles(path), ['latest.onnx', 'm.onnx', 'm.onnx.data']);
  assertCommandSucceeds('export', 'new', '-o', path);
  assert.deepEqual(listFiles(path), ['latest.onnx', 'm.onnx']);
});

test('links into a download cache are replaced, not written through', async () => {
  for (const createLink of [fs.symlinkSync, fs.linkSync]) {
    const cached = exportWithData('old');
    const path = makePath();
    for (const suffix of ['', '.data']) createLink(cached + suffix, path + suffix);
    assertCommandSucceeds('run', path, '-p', 'simplify', '-o', path);
    assert.equal(await getContentHash(cached), hashes.old);
    assert.notEqual(await getContentHash(path), hashes.old);
    assert.deepEqual([fs.lstatSync(path).isFile(), listFiles(path)], [true, ['m.onnx', 'm.onnx.data']]);
  }
});

test('a replaced file keeps its mode and owner, and a new data file takes those of its model', () => {
  const path = makePath();
  fs.writeFileSync(path, '', { mode: 0o600 });
  if (process.getuid() === 0) fs.chownSync(path, 65534, 65534);
  const { uid, gid } = fs.statSync(path);
  exportWithData('old', path);
  assert.deepEqual([getMode(path), getMode(`${path}.data`)], [0o600, 0o600]);
  fs.chmodSync(path, 0o664);
  exportWithData('new', path);
  assert.deepEqual([getMode(path), getMode(`${path}.data`)], [0o664, 0o600]);
  for (const status of [fs.statSync(path), fs.statSync(`${path}.data`)])
    assert.deepEqual([status.uid, status.gid], [uid, gid]);
});

test('standard output, descriptors, devices and pipes receive one self-contained model', async () => {
  const input = exportWithData('old');
  const expected = makePath();
  assertCommandSucceeds('run', input, '-p', 'simplify', '--name', 'streamed', '-o', '/dev/null');
  assertCommandSucceeds('export', 'streamed', '-o', expected);
  const command = `${binaryPath} run ${input} -p simplify --name streamed --db ${server.db}`;
  for (const script of [
    `${command} -o /dev/stdout > out`,
    `${command} -o /dev/stdout | cat > out`,
    `${command} -o /dev/fd/3 3> out`,
    `mkfifo pipe; cat pipe > out & ${command} -o pipe; wait; rm pipe`,
  ]) {
    const path = makePath('out');
    execFileSync('sh', ['-ec', script], { cwd: dirname(path), stdio: 'pipe' });
    assert.deepEqual([listFiles(path), fs.readFileSync(path)], [['out'], fs.readFileSync(expected)], script);
  }
  assertCommandFails(/--external-data needs an ONNX file/, 'export', 'old', '-o', '/dev/null', '--external-data');
});

test('the extension selects the format in any case', async () => {
  const formats = { 'A.JSON': 'json', 'a.Txt': 'text', 'a.gv': 'dot', 'a.TAR': 'bundle', 'a.v2': 'onnx', a: 'onnx' };
  for (const [name, format] of Object.entries(formats)) {
    const path = makePath(name);
    assertCommandSucceeds('export', 'old', '-o', path);
    assert.deepEqual(fs.readFileSync(path), await server.exportGraph('old', format), name);
  }
  assertCommandSucceeds('export', 'old', '-o', makePath('a.md'), '--format', 'text');
});

test('an unusable output is an error before anything is stored', async () => {
  const input = exportWithData('old');
  const run = ['run', input, '--name', 'unstored', '-p', 'simplify', '-o'];
  for (const name of ['a.tar.gz', 'a.ZIP', 'a.svg', 'a.ort', 'a.pbtxt'])
    assertCommandFails(/does not write the format/, ...run, getSiblingPath(input, name));
  assertCommandFails(/does not write the format ".gz"/, ...run, `${input}.tar.gz`, '--format', 'parts');
  assertCommandFails(/did you mean "json"/, ...run, input, '--format', 'jsno');
  assertCommandFails(/not a directory/, ...run, dirname(input));
  assertCommandFails(/No such file or directory/, ...run, getSiblingPath(input, 'absent/a.onnx'));
  for (const suffix of ['-wal', '-shm']) assertCommandFails(/is the database/, ...run, basename(server.db) + suffix);
  assert.deepEqual(listFiles(input), ['m.onnx', 'm.onnx.data']);
  assert.deepEqual(await server.querySql("SELECT * FROM runs WHERE graph = 'unstored'"), []);
});
