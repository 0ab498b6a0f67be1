// `quantize` from file to file, and the run time of its result, against ONNX Runtime's quantisers, which need
// $PASSBOOK_PEERS_PYTHON. The mode "static" includes the calibration on one sample.
import { execFileSync } from 'node:child_process';
import { createWriteStream, readFileSync, writeFileSync } from 'node:fs';
import { basename, join } from 'node:path';
import { pipeline } from 'node:stream/promises';
import { countElements, Random } from '../../support/graphs.mjs';
import { writeNpz } from '../../support/mpi.mjs';
import { decodeModel } from '../../support/onnx.mjs';
import { ort } from '../../support/runtime.mjs';
import { binaryPath } from '../../support/server.mjs';
import { measureInMemory } from '../commands.mjs';
import {
  measureMilliseconds,
  measureMinimum,
  readPeakMegabytes,
  runWithServer,
  saveModel,
  scratchDirectory,
  uploadModel,
} from '../harness.mjs';
import { makeLargeWeightsModel, makeResnet, makeTransformer } from '../models.mjs';
import { measureRunTimeRatio, ourResult, peerResult, python } from '../peers.mjs';

const RUN_COUNT = 3;
const samplePath = join(scratchDirectory, 'calibration.npz');
const peerStatements = {
  weights: [
    'quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=True)',
    'quantizer.process()',
    'onnx.save(quantizer.model.model, target)',
  ],
  dynamic: ['quantize_dynamic(source, target, per_channel=True)'],
  static: ['quantize_static(source, target, Reader(), per_channel=True)'],
};

// Returns the least milliseconds of the peer, without Python's start-up.
function measurePeer(mode, path) {
  const lines = [
    'import logging, sys, timeit, numpy, onnx',
    'from onnxruntime.quantization import quantize_dynamic, quantize_static',
    'from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer',
    'logging.disable(logging.WARNING)',
    'source, target, sample = sys.argv[1:]',
    'class Reader:',
    '  def __init__(self): self.feeds = iter([dict(numpy.load(sample))])',
    '  def get_next(self): return next(self.feeds, None)',
    'def convert():',
    ...peerStatements[mode].map((statement) => `  ${statement}`),
    `print(1000 * min(timeit.repeat(convert, number=1, repeat=${RUN_COUNT})))`,
  ];
  return Number(execFileSync(python, ['-c', lines.join('\n'), path, peerResult, samplePath], { encoding: 'utf8' }));
}

function measureConversion(path, params, row) {
  return runWithServer(async (server) => {
    const time = await measureMilliseconds(async () => {
      await uploadModel(server, path);
      if (params.mode === 'static')
        execFileSync(binaryPath, ['profile', 'g', '--url', server.url, '--inputs', samplePath]);
      await server.runPasses('g', { name: 'quantize', params });
      const model = await server.openRequest('GET', '/v1/graphs/g/export');
      await pipeline(model, createWriteStream(ourResult, { highWaterMark: 1 << 20 }));
    });
    row['peak MB'] = readPeakMegabytes(server.process);
    return time;
  });
}

// One command that stores nothing, as the peer does. It has no profile, so it cannot run the mode "static".
function measureCommand(path, params) {
  const options = Object.entries(params).flatMap(([key, value]) => ['--param', `${key}=${value}`]);
  return measureInMemory(path, ['-p', 'quantize', ...options]);
}

async function compareQuantizers(path, params) {
  const [input] = decodeModel(readFileSync(path)).graph.input;
  const shape = input.type.tensorType.shape.dim.map(({ dimValue }, axis) => Number(dimValue ?? (axis ? 64 : 1)));
  writeNpz(samplePath, { x: new ort.Tensor('float32', new Random(1).nextFloats(countElements(shape)), shape) });
  const row = { model: basename(path, '.onnx'), mode: params.mode };
  row['stored ms'] = await measureMinimum(RUN_COUNT, () => measureConversion(path, params, row));
  row['ours ms'] =
    params.mode === 'static' ? row['stored ms'] : await measureMinimum(RUN_COUNT, () => measureCommand(path, params));
  if (!python) return row;
  row['ORT ms'] = measurePeer(params.mode, path);
  row['speed-up'] = row['ORT ms'] / row['ours ms'];
  row['run time'] = await measureRunTimeRatio(peerResult);
  return row;
}

// Both tools expect a model whose batch normalisations are folded.
function saveSimplifiedModel(name, bytes) {
  const path = saveModel(name, bytes);
  return runWithServer(async (server) => {
    await uploadModel(server, path);
    await server.runPasses('g', 'simplify', { name: 'convert-opset', params: { opset: 21 } });
    writeFileSync(path, await server.exportGraph('g'));
    return path;
  });
}

export default async function measureQuantization() {
  const transformer = await saveSimplifiedModel('transformer', makeTransformer(400, 256));
  const resnet = await saveSimplifiedModel('resnet', makeResnet(8, 64));
  const large = saveModel('100 MB of weights', makeLargeWeightsModel(100));
  const rows = [];
  for (const [path, params] of [
    [transformer, { mode: 'weights', bits: 4 }],
    [large, { mode: 'weights', bits: 4 }],
    [transformer, { mode: 'dynamic' }],
    [transformer, { mode: 'static' }],
    [resnet, { mode: 'static' }],
  ])
    rows.push(await compareQuantizers(path, params));
  return rows;
}
