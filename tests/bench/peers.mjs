// Measures `simplify` from file to file, against other optimisers.
import { execFileSync } from 'node:child_process';
import { createWriteStream, readFileSync } from 'node:fs';
import { basename, join } from 'node:path';
import { pipeline } from 'node:stream/promises';
import { Random } from '../support/graphs.mjs';
import { decodeModel } from '../support/onnx.mjs';
import { ort } from '../support/runtime.mjs';
import { measureInMemory, measureOnnxsim } from './commands.mjs';
import {
  measureMilliseconds,
  measureMinimum,
  readPeakMegabytes,
  runWithServer,
  scratchDirectory,
  uploadModel,
} from './harness.mjs';

export const [ourResult, peerResult] = [join(scratchDirectory, 'ours.onnx'), join(scratchDirectory, 'peer.onnx')];
export const python = process.env.PASSBOOK_PEERS_PYTHON;
const pythonPeers = {
  onnxslim: ['import onnxslim', 'model = onnxslim.slim(model)'],
  onnxscript: ['import onnxscript.optimizer', 'model = onnxscript.optimizer.optimize(model)'],
};

// Resolves to the milliseconds for uploading the model at `path`, running `pass` and exporting the result.
export async function measurePassbook(path, row, pass = 'simplify') {
  return runWithServer(async (server) => {
    const time = await measureMilliseconds(async () => {
      await uploadModel(server, path);
      row.nodes = (await server.runPasses('g', pass)).before.operator_count;
      await pipeline(
        await server.openRequest('GET', '/v1/graphs/g/export'),
        createWriteStream(ourResult, { highWaterMark: 1 << 20 }),
      );
    });
    row['peak MB'] = readPeakMegabytes(server.process);
    return time;
  });
}

async function measureRuntimeOptimiser(path) {
  let session;
  const time = await measureMilliseconds(async () => {
    session = await ort.InferenceSession.create(path, {
      graphOptimizationLevel: 'basic',
      optimizedModelFilePath: peerResult,
      logSeverityLevel: 4,
    });
  });
  await session.release();
  return time;
}

// Returns the milliseconds for loading, transforming and saving the model at `path` in Python.
export function measurePythonPeer([imports, optimise], path) {
  const lines = [
    'import sys, time, onnx',
    imports,
    'start = time.perf_counter()',
    'model = onnx.load(sys.argv[1])',
    optimise,
    'onnx.save(model, sys.argv[2])',
    'print(1000 * (time.perf_counter() - start))',
  ];
  const printed = String(
    execFileSync(python, ['-c', lines.join('\n'), path, peerResult], { stdio: ['ignore', 'pipe', 'ignore'] }),
  );
  return Number(printed.trim().split('\n').at(-1));
}

function countModelOperators(path) {
  const countGraphOperators = ({ node }) =>
    node.reduce(
      (sum, { opType, attribute }) =>
        sum + (opType !== 'Constant') + attribute.reduce((inner, { g }) => inner + (g ? countGraphOperators(g) : 0), 0),
      0,
    );
  return countGraphOperators(decodeModel(readFileSync(path)).graph);
}

// The run time of Passbook's last result divided by that of the model at `path`, with the runtime's default options.
export async function measureRunTimeRatio(path) {
  const random = new Random(1);
  const { input, initializer } = decodeModel(readFileSync(path)).graph;
  const feed = {};
  for (const { name, type } of input.filter((value) => !initializer.some((weight) => weight.name === value.name))) {
    if (type.tensorType?.elemType !== 1) return undefined;
    const dims = type.tensorType.shape.dim.map(({ dimValue }, axis) => Number(dimValue ?? (axis ? 64 : 1)));
    feed[name] = new ort.Tensor(Float32Array.from(random.nextFloats(dims.reduce((a, b) => a * b, 1))), dims);
  }
  const sessions = await Promise.all(
    [ourResult, path].map((model) => ort.InferenceSession.create(model, { intraOpNumThreads: 1, logSeverityLevel: 4 })),
  );
  const times = [Infinity, Infinity];
  for (let run = 0; run < 60; run++)
    times[run % 2] = Math.min(times[run % 2], await measureMilliseconds(() => sessions[run % 2].run(feed)));
  await Promise.all(sessions.map((session) => session.release()));
  return times[0] / times[1];
}

export async function compareOptimisers(path, { runs = 5, isLarge = false } = {}) {
  const row = { model: basename(path, '.onnx') };
  row['ours ms'] = await measureMinimum(runs, () => measurePassbook(path, row));
  row['ORT ms'] = await measureMinimum(isLarge ? 1 : runs, () => measureRuntimeOptimiser(path));
  row['speed-up'] = row['ORT ms'] / row['ours ms'];
  row[':memory: ms'] = await measureMinimum(runs, () => measureInMemory(path, ['-p', 'simplify']));
  row[':memory: speed-up'] = row['ORT ms'] / row[':memory: ms'];
  Object.assign(row, { 'ours left': countModelOperators(ourResult), 'ORT left': countModelOperators(peerResult) });
  if (isLarge) return row;
  row['run time'] = await measureRunTimeRatio(path);
  row['onnxsim ms'] = measureOnnxsim(path, peerResult);
  row['onnxsim left'] = countModelOperators(peerResult);
  for (const [name, peer] of python ? Object.entries(pythonPeers) : []) {
    row[`${name} ms`] = measurePythonPeer(peer, path);
    row[`${name} left`] = countModelOperators(peerResult);
  }
  return row;
}
