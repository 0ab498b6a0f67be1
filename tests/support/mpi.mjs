// Starts MPI processes on this machine, and reads and writes the .npz files of `execute` without Passbook.
import assert from 'node:assert/strict';
import { execFileSync, spawnSync } from 'node:child_process';
import { existsSync, mkdirSync, readFileSync, realpathSync, writeFileSync } from 'node:fs';
import { homedir } from 'node:os';
import { dirname, join } from 'node:path';
import { crc32 } from 'node:zlib';
import { ort } from './runtime.mjs';
import { binaryPath } from './server.mjs';

export const libraryPath = join(dirname(realpathSync(binaryPath)), 'libpassbook_ort.so');
// Where ./dev installs it.
export const pythonPath = join(process.env.XDG_CACHE_HOME || join(homedir(), '.cache'), 'passbook/python/bin/python');

// In CI, a test whose program is missing fails instead of being skipped.
const getSkipReason = (path, name) => !existsSync(path) && !process.env.CI && `needs ${name}`;
export const mpiSkipReason = getSkipReason(libraryPath, 'Open MPI');
export const pythonSkipReason = mpiSkipReason || getSkipReason(pythonPath, 'Python with onnxruntime');

// Keeps MPI on shared memory and loopback, for any user and any number of cores.
export const mpiEnvironment = {
  ...process.env,
  OMPI_ALLOW_RUN_AS_ROOT: '1',
  OMPI_ALLOW_RUN_AS_ROOT_CONFIRM: '1',
  OMPI_MCA_rmaps_base_oversubscribe: '1',
  OMPI_MCA_hwloc_base_binding_policy: 'none',
  OMPI_MCA_odls_base_sigkill_timeout: '0',
  OMPI_MCA_btl: 'self,vader',
  OMPI_MCA_pml: 'ob1',
  OMPI_MCA_plm: 'isolated',
  OMPI_MCA_oob_tcp_if_include: 'lo',
  OPENBLAS_NUM_THREADS: '1',
};

// Runs a Python script of this directory on each rank. A hang fails the test.
export function runPythonRanks(rankCount, script, scriptArguments, env = {}) {
  const command = [pythonPath, '-B', join(import.meta.dirname, script), libraryPath, ...scriptArguments];
  const result = spawnSync('mpirun', ['-np', String(rankCount), ...command], {
    encoding: 'utf8',
    env: { ...mpiEnvironment, ...env },
    timeout: 300_000,
  });
  assert.ifError(result.error);
  return result;
}

// Unpacks the head of `graph` in the format "ranks", and resolves to the directory.
export async function exportRanks(server, graph) {
  const directory = join(server.directory, `${graph}-ranks`);
  mkdirSync(directory);
  execFileSync('tar', ['-x', '-C', directory], { input: await server.exportGraph(graph, 'ranks') });
  return directory;
}

// Runs the head of `graph` with `passbook execute`, and returns its outputs as ort.Tensors.
export function executeGraph(server, graph, feed) {
  writeNpz(join(server.directory, 'in.npz'), feed);
  const { status, stderr } = server.runCli(
    'execute',
    graph,
    '--url',
    server.url,
    '--inputs',
    'in.npz',
    '-o',
    'out.npz',
  );
  assert.equal(status, 0, stderr);
  return readNpz(join(server.directory, 'out.npz'));
}

export const NUMPY_TYPES = {
  float32: ['<f4', Float32Array],
  float64: ['<f8', Float64Array],
  int8: ['|i1', Int8Array],
  uint8: ['|u1', Uint8Array],
  int32: ['<i4', Int32Array],
  int64: ['<i8', BigInt64Array],
  bool: ['<b1', Uint8Array],
};

function packIntegers(...fields) {
  return Buffer.concat(fields.map(([size, value]) => Buffer.from(Uint32Array.of(value).buffer, 0, size)));
}

function encodeNpy({ type, dims, data }) {
  const header = `{'descr': '${NUMPY_TYPES[type][0]}', 'fortran_order': False, 'shape': (${dims.map((size) => `${size},`).join('')})}\n`;
  return Buffer.concat([
    Buffer.from('\x93NUMPY\x01\x00', 'latin1'),
    packIntegers([2, header.length]),
    Buffer.from(header),
    Buffer.from(data.buffer, data.byteOffset, data.byteLength),
  ]);
}

// Writes an object of ort.Tensors as an uncompressed zip.
export function writeNpz(path, tensors) {
  const [members, directory] = [[], []];
  for (const [key, tensor] of Object.entries(tensors)) {
    const [name, contents] = [Buffer.from(`${key}.npy`), encodeNpy(tensor)];
    const sizes = packIntegers([4, crc32(contents)], [4, contents.length], [4, contents.length], [4, name.length]);
    const fields = Buffer.concat([packIntegers([2, 20], [2, 0x800], [2, 0], [4, 0]), sizes]);
    const offset = packIntegers([4, Buffer.concat(members).length]);
    directory.push(Buffer.from('PK\x01\x02\x14\x00'), fields, Buffer.alloc(10), offset, name);
    members.push(Buffer.from('PK\x03\x04'), fields, name, contents);
  }
  const [body, index, count] = [Buffer.concat(members), Buffer.concat(directory), Object.keys(tensors).length];
  const end = packIntegers([4, 0], [2, count], [2, count], [4, index.length], [4, body.length], [2, 0]);
  writeFileSync(path, Buffer.concat([body, index, Buffer.from('PK\x05\x06'), end]));
}

// Reads an uncompressed zip by its central directory, as NumPy does, into an object of ort.Tensors.
export function readNpz(path) {
  const [file, tensors] = [readFileSync(path), {}];
  for (let entry = file.readUInt32LE(file.length - 6); file.readUInt32LE(entry) === 0x02014b50;) {
    const [nameSize, member] = [file.readUInt16LE(entry + 28), file.readUInt32LE(entry + 42)];
    const start = member + 30 + file.readUInt16LE(member + 26) + file.readUInt16LE(member + 28);
    const contents = file.subarray(start, start + file.readUInt32LE(entry + 24));
    assert.equal(crc32(contents), file.readUInt32LE(entry + 16));
    const dataStart = 10 + contents.readUInt16LE(8);
    const [, code, shape] = contents.toString('latin1', 10, dataStart).match(/'descr': '(.*?)'.*'shape': \((.*)\)/);
    const [type, [, TypedArray]] = Object.entries(NUMPY_TYPES).find(([, [known]]) => known.slice(1) === code.slice(1));
    const data = new TypedArray(Uint8Array.from(contents.subarray(dataStart)).buffer);
    const dims = (shape.match(/\d+/g) ?? []).map(Number);
    tensors[file.toString('utf8', entry + 46, entry + 42 + nameSize)] = new ort.Tensor(type, data, dims);
    entry += 46 + nameSize + file.readUInt16LE(entry + 30) + file.readUInt16LE(entry + 32);
  }
  return tensors;
}
