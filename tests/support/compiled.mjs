// Compiles the kernels of a graph with `passbook compile`, and runs the result in ONNX Runtime for Python.
import assert from 'node:assert/strict';
import { execFileSync, spawnSync } from 'node:child_process';
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { pythonPath } from './mpi.mjs';
import { binaryPath } from './server.mjs';

export const compiledSkipReason = !existsSync(pythonPath) && !process.env.CI && 'needs Python with onnxruntime';

export const WARNING_FLAGS = '-Wall -Wextra -Wshadow -Werror';
// With these, small tensors have several tiles and tasks, and scratch memory is an allocation of its own.
export const SANITIZER_FLAGS =
  '-O0 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all ' +
  '-DTILE_ELEMENTS=24 -DMIN_TASK_COST=16 -DSTACK_SCRATCH_BYTES=1';

const ARRAY_TYPES = {
  float16: Float16Array,
  float32: Float32Array,
  float64: Float64Array,
  int8: Int8Array,
  int16: Int16Array,
  int32: Int32Array,
  int64: BigInt64Array,
  uint8: Uint8Array,
  uint16: Uint16Array,
  uint32: Uint32Array,
  uint64: BigUint64Array,
  bool: Uint8Array,
};

export const createTensor = (type, values, dims = [values.length]) => ({
  type,
  dims,
  data: ARRAY_TYPES[type].from(values, type.endsWith('int64') ? BigInt : Number),
});

export function runCompileCommand(server, commandArguments, env = {}) {
  return spawnSync(binaryPath, ['compile', '--url', server.url, ...commandArguments], {
    cwd: server.directory,
    encoding: 'utf8',
    env: { ...process.env, ...env },
  });
}

// Returns the paths `model`, `library` and `source`, and the command's output. Every kernel must be compiled.
export function compileGraph(server, graph, flags = '') {
  const directory = join(server.directory, `${graph}-compiled`);
  const { status, stdout, stderr } = runCompileCommand(server, [graph, '-o', directory], { CFLAGS: flags });
  assert.deepEqual([status, stderr], [0, '']);
  const [model, library, source] = ['model.onnx', 'kernels.so', 'kernels.c'].map((name) => join(directory, name));
  return { model, library, source, stdout };
}

const mapValues = (object, convert) =>
  Object.fromEntries(Object.entries(object).map(([name, value]) => [name, convert(value)]));
const encodeTensor = ({ type, dims, data }) => ({
  type,
  dims,
  data: new Uint8Array(data.buffer, data.byteOffset, data.byteLength).toBase64(),
});
const decodeTensor = ({ type, dims, data }) => ({
  type,
  dims,
  data: new ARRAY_TYPES[type](Uint8Array.fromBase64(data).buffer),
});

// AddressSanitizer must be loaded first, and intercepts exceptions only if the C++ library is loaded with it.
function createSanitizerEnvironment() {
  const findLibrary = (name) => execFileSync('cc', [`-print-file-name=${name}`], { encoding: 'utf8' }).trim();
  return { LD_PRELOAD: ['libasan.so', 'libstdc++.so'].map(findLibrary).join(':'), ASAN_OPTIONS: 'detect_leaks=0' };
}

// Runs the `tasks` that run_compiled.py describes in one process, and returns their results.
export function runCompiledTasks(tasks, { isSanitized = false } = {}) {
  const input = JSON.stringify(
    tasks.map((task) => ({ ...task, feeds: task.feeds.map((feed) => mapValues(feed, encodeTensor)) })),
  );
  const { status, stdout, stderr } = spawnSync(pythonPath, ['-B', join(import.meta.dirname, 'run_compiled.py')], {
    input,
    encoding: 'utf8',
    maxBuffer: 1 << 30,
    env: {
      ...process.env,
      ORT_DISABLE_TELEMETRY: '1',
      OPENBLAS_NUM_THREADS: '1',
      ...(isSanitized && createSanitizerEnvironment()),
    },
  });
  assert.equal(status, 0, stderr);
  return JSON.parse(stdout).map((results) =>
    results.map((result) => (result.outputs ? { outputs: mapValues(result.outputs, decodeTensor) } : result)),
  );
}

// Returns the outputs of one result of runCompiledTasks, which must not be an error.
export const getOutputs = ({ outputs, error }) => outputs ?? assert.fail(error);
