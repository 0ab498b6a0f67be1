// `convert-precision` from file to file, against ONNX Runtime's converter, which needs $PASSBOOK_PEERS_PYTHON.
import { basename } from 'node:path';
import { measureMinimum, saveModel } from '../harness.mjs';
import { makeLargeWeightsModel, makeResnet, makeTransformer } from '../models.mjs';
import { measurePassbook, measurePythonPeer, python } from '../peers.mjs';

const peer = [
  'from onnxruntime.transformers.float16 import convert_float_to_float16',
  'model = convert_float_to_float16(model, keep_io_types=True)',
];

async function compareConverters(path, runs) {
  const row = { model: basename(path, '.onnx') };
  row['ours ms'] = await measureMinimum(runs, () =>
    measurePassbook(path, row, { name: 'convert-precision', params: { dtype: 'float16' } }),
  );
  if (!python) return row;
  row['ORT ms'] = await measureMinimum(runs, () => measurePythonPeer(peer, path));
  row['speed-up'] = row['ORT ms'] / row['ours ms'];
  return row;
}

export default async function measurePrecisionConversion() {
  const paths = [
    saveModel('transformer', makeTransformer(2000, 64)),
    saveModel('resnet', makeResnet(16, 48)),
    saveModel('deep transformer', makeTransformer(8000, 16)),
    saveModel('100 MB of weights', makeLargeWeightsModel(100)),
  ];
  const rows = [];
  for (const path of paths) rows.push(await compareConverters(path, 3));
  rows.push(await compareConverters(saveModel('440 MB of weights', makeLargeWeightsModel(440)), 1));
  return rows;
}
