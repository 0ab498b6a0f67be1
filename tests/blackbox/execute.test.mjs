// `passbook execute`, with real MPI processes for sharded and staged versions.
import assert from 'node:assert/strict';
import { execFileSync, spawn, spawnSync } from 'node:child_process';
import { once } from 'node:events';
import { copyFileSync, mkdtempSync, readdirSync, readFileSync, symlinkSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { describe, test } from 'node:test';
import { makeResnet, makeTransformer } from '../bench/models.mjs';
import { makeGraph, makeInt64Vector, makeNode, makeScalar, makeTensor, makeWeights } from '../support/graphs.mjs';
import {
  executeGraph,
  mpiEnvironment,
  mpiSkipReason,
  pythonPath,
  pythonSkipReason,
  readNpz,
  writeNpz,
} from '../support/mpi.mjs';
import { makeDecoderFeed, makeOptimumDecoder } from '../support/optimum-decoder.mjs';
import { assertSameOutputs, createFeed, ort, runModel } from '../support/runtime.mjs';
import { binaryPath, repositoryRoot, startSharedServer, waitUntil } from '../support/server.mjs';
import { runtimeSkipReason } from '../support/tools.mjs';

const server = startSharedServer();
const shard = (devices, cut) => ({ name: 'shard', params: { devices, cut } });
const partition = (devices) => ({ name: 'partition', params: { devices } });
const createInput = (shape, dtype) => createFeed({ inputs: [makeTensor('x', shape, dtype)] });
const createDirectory = () => mkdtempSync(join(server.directory, 'run, $(x) '));
const makeArguments = (graph, options) => ['execute', graph, '--inputs', 'in.npz', '-o', 'out.npz', ...options];

const linear = makeGraph(
  [makeTensor('x', ['batch', 3])],
  [makeWeights('w', [3, 2]), makeNode('product', 'MatMul', ['x', 'w']), makeNode('y', 'Relu', ['product'])],
  ['y'],
);

async function createGraph(model, ...passes) {
  const graph = await server.submitGraph(model);
  if (passes.length) await server.runPasses(graph, ...passes);
  return graph;
}

// Runs `execute` in `cwd`, on `feed` if that is given. Returns the result with the names of the files in `cwd`.
function runExecute(
  graph,
  feed,
  { options = ['--url', server.url], command = [binaryPath], env, cwd = createDirectory() } = {},
) {
  if (feed) writeNpz(join(cwd, 'in.npz'), feed);
  const result = spawnSync(command[0], [...command.slice(1), ...makeArguments(graph, options)], {
    cwd,
    encoding: 'utf8',
    env: { ...process.env, ...env },
    timeout: 300_000,
  });
  return { ...result, cwd, files: readdirSync(cwd).sort() };
}

async function assertOriginalOutputs(graph, feed, settings) {
  const { status, stderr, cwd, files } = runExecute(graph, feed, settings);
  assert.deepEqual([status, stderr, files], [0, '', ['in.npz', 'out.npz']]);
  const [expected] = await runModel(await server.exportGraph(graph, 'onnx', 1), feed);
  assertSameOutputs(readNpz(join(cwd, 'out.npz')), expected);
}

function assertRefused(expected, graph, feed, settings) {
  const { status, stderr, files } = runExecute(graph, feed, settings);
  assert.match(stderr, expected);
  assert.deepEqual([status, files], [2, ['in.npz']]);
}

// Returns a directory with a copy of the executable and links to the named files of the build.
function copyBinary(...siblings) {
  const directory = createDirectory();
  copyFileSync(binaryPath, join(directory, 'passbook'));
  for (const name of siblings) symlinkSync(join(dirname(binaryPath), name), join(directory, name));
  return join(directory, 'passbook');
}

describe('a plain version', { skip: runtimeSkipReason }, () => {
  test('runs from a server or a database, at any version, without mpirun', async () => {
    const graph = await createGraph(linear, 'lower');
    const feed = createInput([5, 3]);
    await assertOriginalOutputs(graph, feed, { options: ['--url', server.url, '--version', '1'], env: { PATH: '' } });
    await assertOriginalOutputs(graph, feed, { options: ['--db', server.db, '--version', '1'] });
    await assertOriginalOutputs(graph, feed, { env: { PATH: '' } });
  });

  test("runs as it is, without the runtime's optimisations", async () => {
    // The runtime would merge the padding into the pool, which ignores padding instead of taking it for zeros.
    const nodes = [
      makeInt64Vector('pads', [0, 0, 1, 1, 0, 0, 1, 1]),
      makeNode('padded', 'Pad', ['x', 'pads']),
      makeNode('y', 'MaxPool', ['padded'], { kernel_shape: [2, 2] }),
    ];
    const graph = await createGraph(makeGraph([makeTensor('x', [1, 1, 1, 1])], nodes, ['y']));
    const { y } = executeGraph(server, graph, { x: new ort.Tensor('float32', [-1], [1, 1, 1, 1]) });
    assert.deepEqual([...y.data], [0, 0, 0, 0]);
  });

  test('inputs of the wrong name, dtype or shape are refused', async () => {
    const [graph, { x }] = [await createGraph(linear), createInput([5, 3])];
    assertRefused(/unknown input "X"; did you mean "x"/, graph, { X: x });
    assertRefused(/unknown input "attention_mask"; the graph's inputs are \["x"\]/, graph, { x, attention_mask: x });
    assertRefused(/the input "x" \(float32\[batch,3\]\) is missing/, graph, {});
    assertRefused(/the input "x" has the dtype float64; expected float32/, graph, createInput([5, 3], 'float64'));
    assertRefused(/wrong shape: float32\[5,4\]; expected float32\[batch,3\]/, graph, createInput([5, 4]));
    assertRefused(/wrong shape: float32\[3\]; expected float32\[batch,3\]/, graph, createInput([3]));
    assertRefused(/--hostfile requires/, graph, { x }, { options: ['--url', server.url, '--hostfile', 'in.npz'] });
  });

  test('a malformed input file is refused, and an earlier output is kept', async () => {
    const [graph, cwd] = [await createGraph(linear), createDirectory()];
    writeFileSync(join(cwd, 'out.npz'), 'earlier');
    const { stderr } = runExecute(
      graph,
      { x: { ...createInput([5, 3]).x, dims: [6, 3], data: new Float32Array(15) } },
      { cwd },
    );
    assert.match(stderr, /in.npz: .* 60 bytes, which does not match its shape/);
    writeFileSync(join(cwd, 'in.npz'), '{"x": [1, 2, 3]}');
    assert.match(runExecute(graph, null, { cwd }).stderr, /in.npz is not a .npz file/);
    assert.equal(readFileSync(join(cwd, 'out.npz'), 'utf8'), 'earlier');
  });

  test('a missing runtime is reported', async () => {
    const env = { PASSBOOK_ONNXRUNTIME: join(server.directory, 'missing.so') };
    assertRefused(/cannot load ONNX Runtime .*missing.so/, await createGraph(linear), createInput([1, 3]), { env });
  });

  test('NumPy writes the inputs and reads the outputs, of any name and dtype', { skip: pythonSkipReason }, async () => {
    const dtypes = ['float16', 'bfloat16', 'uint8', 'int16', 'uint64', 'bool', 'string'];
    const inputs = dtypes.map((dtype) => makeTensor(`/é/${dtype}`, [2, null], dtype));
    const nodes = dtypes.map((dtype) => makeNode(`/ü/${dtype}`, 'Transpose', [`/é/${dtype}`]));
    nodes.push(makeNode('rows', 'SplitToSequence', ['/é/bool']));
    const graph = await createGraph(
      makeGraph(
        inputs,
        nodes,
        nodes.map(({ name }) => name),
      ),
    );
    const script = `
import subprocess, sys, numpy as np
values = np.arange(6).reshape(3, 2).T  # column-major
inputs = {dtype: values.astype(dtype) for dtype in ("float16", "uint8", "int16", "uint64", "bool")}
inputs |= {"bfloat16": values.astype("float32"), "string": np.array([["", "a"], ["grüße", "𝛑"]])}
np.savez_compressed("in.npz", **{f"/é/{name}": value for name, value in inputs.items()})
subprocess.run(sys.argv[1:], check=True)
outputs = np.load("out.npz")
for name, value in inputs.items():
    np.testing.assert_array_equal(outputs[f"/ü/{name}"], value.T, strict=True)
np.testing.assert_array_equal(outputs["rows/1"], inputs["bool"][1:], strict=True)
print(len(outputs))`;
    const { stdout, stderr } = runExecute(graph, null, { command: [pythonPath, '-c', script, binaryPath] });
    assert.equal(stdout, '9\n', stderr);
  });
});

describe('a version for several devices', { skip: mpiSkipReason }, () => {
  const [decoder, decoderFeed] = [makeOptimumDecoder(), makeDecoderFeed([5, 90, 17], 4)];
  const cases = [
    ['the batch', makeTransformer(1, 16), shard(2, 'N'), createInput([5, 3, 16])],
    ['a batch that is smaller than the device count', makeTransformer(1, 16), shard(4, 'N'), createInput([3, 2, 16])],
    ['the height', makeResnet(2, 2), shard(3, 'H'), createInput([1, 2, 32, 32])],
    ['the height', makeResnet(2, 2), shard(8, 'H'), createInput([2, 2, 32, 32])],
    ...[2, 3, 8].map((devices) => ['the weights', decoder, shard(devices, 'tensor'), decoderFeed]),
    ...[3, 4].map((devices) => ['the layers', decoder, partition(devices), decoderFeed]),
  ];
  for (const [subject, model, pass, feed] of cases)
    test(`${pass.params.devices} ranks divide ${subject}`, async () => {
      const [expected] = await runModel(model, feed);
      assertSameOutputs(executeGraph(server, await createGraph(model, pass), feed), expected);
    });

  test('the example of docs/execute.md runs', { skip: pythonSkipReason }, () => {
    const cwd = createDirectory();
    symlinkSync(join(repositoryRoot, 'examples'), join(cwd, 'examples'));
    const [script] = readFileSync(join(repositoryRoot, 'docs/execute.md'), 'utf8').match(/(?<=```bash\n).*?(?=```)/s);
    const env = { ...mpiEnvironment, PATH: `${dirname(binaryPath)}:${dirname(pythonPath)}:${process.env.PATH}` };
    const { status, stderr } = spawnSync('bash', ['-eo', 'pipefail', '-c', script], { cwd, env, encoding: 'utf8' });
    assert.equal(status, 0, stderr);
  });

  test('the trace has a process for each rank', async () => {
    const options = ['--url', server.url, '--trace', 'trace.json', '--runs', '2'];
    const { status, stderr, cwd } = runExecute(await createGraph(linear, shard(2, 'N')), createInput([4, 3]), {
      options,
    });
    assert.equal(status, 0, stderr);
    const { traceEvents } = JSON.parse(readFileSync(join(cwd, 'trace.json')));
    assert.deepEqual(
      traceEvents.filter(({ name }) => name === 'Main').map(({ pid }) => pid),
      [0, 0, 1, 1],
    );
  });

  test('a missing mpirun, library or host file is reported', async () => {
    const [graph, feed] = [await createGraph(linear, shard(2, 'N')), createInput([4, 3])];
    assertRefused(/requires mpirun, which is not in \$PATH; install/, graph, feed, { env: { PATH: server.directory } });
    const command = [copyBinary('libonnxruntime.so.1')];
    assertRefused(/requires .*libpassbook_ort.so, .* install libopenmpi-dev/, graph, feed, { command });
    assertRefused(/cannot read the host file hosts/, graph, feed, {
      options: ['--url', server.url, '--hostfile', 'hosts'],
    });
  });

  test('a failure on one rank stops all, and its cause is reported', async () => {
    const nodes = [
      makeWeights('table', [4, 3]),
      makeNode('rows', 'Gather', ['table', 'x']),
      makeNode('y', 'Relu', ['rows']),
    ];
    const graph = await createGraph(makeGraph([makeTensor('x', ['batch'], 'int64')], nodes, ['y']), shard(2, 'N'));
    const x = new ort.Tensor('int64', [0n, 1n, 2n, 77n], [4]);
    assertRefused(
      /^passbook: rank 1: the model fails in ONNX Runtime: .*idx=77/,
      graph,
      { x },
      { env: mpiEnvironment },
    );
  });

  test('SIGTERM stops the ranks, and leaves no file', async () => {
    const body = makeGraph(
      [makeTensor('index', [], 'int64'), makeTensor('continues', [], 'bool'), makeTensor('state', [4, 3])],
      [makeNode('again', 'Identity', ['continues']), makeNode('next', 'Tanh', ['state'])],
      ['again', 'next'],
    );
    const loop = makeNode('y', 'Loop', ['count', 'always', 'x'], {}, { graphs: { body } });
    const nodes = [makeScalar('count', 2 ** 50, 'int64'), makeScalar('always', true, 'bool'), loop];
    const graph = await createGraph(makeGraph([makeTensor('x', [4, 3])], nodes, ['y']), shard(2, 'N'));
    const cwd = createDirectory();
    writeNpz(join(cwd, 'in.npz'), createInput([4, 3]));
    const child = spawn(binaryPath, makeArguments(graph, ['--url', server.url]), { cwd, env: mpiEnvironment });
    const readProcessFile = (pid, name) => {
      try {
        return readFileSync(`/proc/${pid}/${name}`, 'utf8');
      } catch {
        return ''; // not a process, or it has exited
      }
    };
    const listJobProcesses = () => readdirSync('/proc').filter((pid) => readProcessFile(pid, 'cmdline').includes(cwd));
    const hasLoadedLibrary = (pid) => readProcessFile(pid, 'maps').includes('libpassbook_ort');
    await waitUntil(() => listJobProcesses().filter(hasLoadedLibrary).length === 2).finally(() => child.kill());
    await once(child, 'exit');
    await waitUntil(() => listJobProcesses().length === 0);
    assert.deepEqual(readdirSync(cwd), ['in.npz']);
  });

  test('a host file runs the ranks over TCP, between two network namespaces', async (t) => {
    const hosts = [1, 2].map((index) => ({
      namespace: `passbook-${process.pid}-${index}`,
      address: `192.0.2.${index}`,
    }));
    const runIp = (command) => execFileSync('ip', command.split(' '), { encoding: 'utf8' });
    for (const { namespace } of hosts) {
      if (spawnSync('ip', ['netns', 'add', namespace]).status !== 0) return t.skip('cannot create a network namespace');
      t.after(() => runIp(`netns delete ${namespace}`));
    }
    const [first, second] = hosts;
    const link = `link add cluster netns ${first.namespace} type veth peer cluster netns ${second.namespace}`;
    if (spawnSync('ip', link.split(' ')).status !== 0) return t.skip('cannot create a veth pair');
    for (const { namespace, address } of hosts)
      for (const command of [`address add ${address}/24 dev cluster`, 'link set cluster up', 'link set lo up'])
        runIp(`-n ${namespace} ${command}`);

    // This takes the role of ssh. Open MPI tells machines apart by their host names.
    const [agent, hostfile] = ['agent', 'hosts'].map((name) => join(server.directory, name));
    const login = `exec ip netns exec ${second.namespace} unshare --uts sh -c "hostname second; $*"`;
    writeFileSync(agent, `#!/bin/sh\nshift\n${login}\n`, { mode: 0o755 });
    writeFileSync(hostfile, hosts.map(({ address }) => `${address} slots=2\n`).join(''));
    const env = {
      OMPI_MCA_plm_rsh_agent: agent,
      OMPI_MCA_pml: 'ob1',
      OMPI_MCA_btl: 'self,tcp',
      OMPI_MCA_btl_tcp_if_include: 'cluster',
      OMPI_MCA_oob_tcp_if_include: 'cluster',
    };
    const feed = createInput([200_000, 3]);
    await assertOriginalOutputs(await createGraph(linear, shard(4, 'N')), feed, {
      command: ['ip', 'netns', 'exec', first.namespace, binaryPath],
      options: ['--db', server.db, '--hostfile', hostfile],
      env,
    });
    // Each of the first host's two ranks received the second host's half of the output.
    const [{ stats64 }] = JSON.parse(runIp(`-n ${first.namespace} -json -statistics link show cluster`));
    assert.ok(stats64.rx.bytes > 200_000 * 2 * 4, `${stats64.rx.bytes} bytes`);
  });
});
