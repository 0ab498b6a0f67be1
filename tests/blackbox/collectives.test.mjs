// libpassbook_ort.so in a stock ONNX Runtime for Python, with real MPI processes.
import assert from 'node:assert/strict';
import { execFileSync, spawnSync } from 'node:child_process';
import { mkdirSync, readFileSync, symlinkSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { describe, test } from 'node:test';
import { makeGraph, makeInt64Vector, makeNode, makeTensor } from '../support/graphs.mjs';
import {
  exportRanks,
  libraryPath,
  mpiEnvironment,
  pythonPath,
  pythonSkipReason,
  runPythonRanks,
  writeNpz,
} from '../support/mpi.mjs';
import { makeDecoderFeed, makeOptimumDecoder } from '../support/optimum-decoder.mjs';
import { createFeed, runModel } from '../support/runtime.mjs';
import { binaryPath, repositoryRoot, startSharedServer } from '../support/server.mjs';

const server = startSharedServer();

// The AllReduce has the same shape for every batch size.
const makeBatchSum = (op) =>
  makeGraph(
    [makeTensor('x', ['batch', 3])],
    [makeNode('mapped', op, ['x']), makeInt64Vector('axes', [0]), makeNode('sum', 'ReduceSum', ['mapped', 'axes'])],
    ['sum'],
  );

// Resolves to a task of run_rank.py for each of two ranks.
async function createTasks({ op = 'Relu', batch = 4 } = {}) {
  const graph = await server.submitGraph(makeBatchSum(op));
  await server.runPasses(graph, { name: 'shard', params: { devices: 2, cut: 'N' } });
  const directory = await exportRanks(server, graph);
  writeNpz(join(directory, 'in.npz'), createFeed(makeBatchSum(op), { batch }));
  return [0, 1].map((rank) => ({ model: join(directory, `rank${rank}.onnx`), inputs: join(directory, 'in.npz') }));
}

const runTasks = (tasks, env) => runPythonRanks(tasks.length, 'run_rank.py', [JSON.stringify(tasks)], env);

function assertFailure({ status, stdout, stderr }, expected) {
  assert.match(stderr, expected);
  assert.notEqual(status, 0);
  return stdout;
}

describe('libpassbook_ort.so', { skip: pythonSkipReason }, () => {
  test('every operator matches NumPy for every dtype, on three ranks', () => {
    const { status, stdout, stderr } = runPythonRanks(3, 'collective_cases.py', ['operators']);
    assert.equal(status, 0, stderr);
    assert.equal(stdout.match(/checked/g).length, 3);
  });

  test('only the library links MPI, and it exports only its entry point', () => {
    const listDependencies = (path) => execFileSync('ldd', [path], { encoding: 'utf8' });
    assert.match(listDependencies(libraryPath), /libmpi/);
    assert.doesNotMatch(listDependencies(binaryPath), /libmpi/);
    const symbols = execFileSync('nm', ['-D', '--defined-only', libraryPath], { encoding: 'utf8' });
    assert.deepEqual(symbols.match(/(?<= T )\w+/g), ['RegisterCustomOps']);
  });

  test('the wrong number of processes is refused', async () => {
    const [task] = await createTasks();
    assertFailure(runTasks([task]), /exported for 2 ranks, but the number of MPI processes is 1; .* mpirun -np 2/);
  });

  test("another rank's file is refused", async () => {
    const [task] = await createTasks();
    assertFailure(runTasks([task, task]), /the process of rank 1 loaded the file of rank 0/);
  });

  test('ranks from different exports are refused', async () => {
    const [[first], [, second]] = [await createTasks(), await createTasks({ op: 'Tanh' })];
    assert.equal(assertFailure(runTasks([first, second]), /the ranks come from different exports/), '');
  });

  test('stages from different exports that wait for each other in a cycle are refused', () => {
    assertFailure(runPythonRanks(3, 'collective_cases.py', ['cycle']), /the ranks come from different exports/);
  });

  test('inputs of different shapes are refused, even if the partial sums have the same shape', async () => {
    const [[first], [, second]] = [await createTasks(), await createTasks({ batch: 6 })];
    const expected = /input shapes differ between ranks: the input sizes are \[[46][,3]*\] on rank \d and \[[46]/;
    assert.equal(assertFailure(runTasks([first, second]), expected), '');
  });

  test('operands with equal element counts and different shapes are refused', () => {
    const expected = /AllReduce "node": the input shapes differ .* float32\[[23],[23]\] on rank \d and float32/;
    assertFailure(runPythonRanks(2, 'collective_cases.py', ['shapes']), expected);
  });

  test('bounds that exceed the tensor are refused', () => {
    const expected = /the tensor is float32\[2\], but "bounds" gives rank 1 the size 3 on axis 0/;
    assertFailure(runPythonRanks(2, 'collective_cases.py', ['bounds']), expected);
  });

  test('an exception on one rank stops the others', async () => {
    const [first, second] = await createTasks();
    assertFailure(runTasks([first, { ...second, runs: 0, ending: 'raise' }]), /the application failed/);
  });

  test('a rank that exits early is an error on the others', async () => {
    const [first, second] = await createTasks();
    assertFailure(runTasks([{ ...first, runs: 2 }, second]), /rank 1 exited before this operation/);
  });

  test('a rank that never arrives is an error after the timeout', async () => {
    const [first, second] = await createTasks();
    const result = runTasks([first, { ...second, runs: 0, ending: 'sleep' }], { PASSBOOK_COLLECTIVE_TIMEOUT: '1' });
    assertFailure(result, /rank 1 did not respond within the timeout of 1 s/);
  });

  test('the walkthrough of docs/devices.md generates the tokens of the original decoder', async () => {
    const [decoder, cwd] = [makeOptimumDecoder(), join(server.directory, 'walkthrough')];
    mkdirSync(cwd);
    writeFileSync(join(cwd, 'decoder.onnx'), decoder);
    symlinkSync(join(repositoryRoot, 'examples'), join(cwd, 'examples'));
    const page = readFileSync(join(repositoryRoot, 'docs/devices.md'), 'utf8');
    const script = page.match(/(?<=```bash\n).*?(?=```)/gs).join('');
    const env = { ...mpiEnvironment, PATH: `${dirname(binaryPath)}:${dirname(pythonPath)}:${process.env.PATH}` };
    const { status, stdout, stderr } = spawnSync('bash', ['-eo', 'pipefail', '-c', script], {
      cwd,
      env,
      encoding: 'utf8',
    });
    assert.equal(status, 0, stderr);

    // The reference uses no cache: it runs the original on all tokens so far.
    const [tokenCount, ...tokens] = script
      .match(/generate\.py ranks ([\d ]+)/)[1]
      .split(' ')
      .map(Number);
    for (let step = 0; step < tokenCount; step++) {
      const [{ logits }] = await runModel(decoder, makeDecoderFeed(tokens, 0));
      const scores = logits.data.slice(-logits.dims[2]);
      tokens.push(scores.indexOf(Math.max(...scores)));
    }
    assert.ok(stdout.split('\n').includes(tokens.slice(-tokenCount).join(' ')), `${tokens}\n${stdout}`);
    assert.ok(new Set(tokens).size > tokenCount / 2);
  });
});
