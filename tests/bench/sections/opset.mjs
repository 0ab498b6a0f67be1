// `convert-opset` from file to file, against onnx's version converter, which needs $PASSBOOK_PEERS_PYTHON.
import { basename } from 'node:path';
import { measureInMemory } from '../commands.mjs';
import { measureMinimum, saveModel } from '../harness.mjs';
import { makeLargeWeightsModel, makeResnet, makeTransformer } from '../models.mjs';
import { measurePassbook, measurePythonPeer, python } from '../peers.mjs';

function measureOnnxConverter(path, opset) {
  const peer = ['import onnx.version_converter', `model = onnx.version_converter.convert_version(model, ${opset})`];
  try {
    return measurePythonPeer(peer, path);
  } catch (error) {
    // The converter raises an exception for a node that it cannot convert.
    if (error.status === 1) return 'fails';
    throw error;
  }
}

async function compareConverters(path, opset) {
  const row = { model: basename(path, '.onnx'), opset };
  row['ours ms'] = await measureMinimum(3, () =>
    measurePassbook(path, row, { name: 'convert-opset', params: { opset } }),
  );
  row[':memory: ms'] = await measureMinimum(3, () =>
    measureInMemory(path, ['-p', 'convert-opset', '--param', `opset=${opset}`]),
  );
  if (python) row['onnx ms'] = measureOnnxConverter(path, opset);
  if (typeof row['onnx ms'] === 'number') {
    row['speed-up'] = row['onnx ms'] / row['ours ms'];
    row[':memory: speed-up'] = row['onnx ms'] / row[':memory: ms'];
  }
  // The table is printed only at the end, which the converter can delay by minutes.
  console.error(`measured ${row.model} at opset ${opset} after ${process.uptime().toFixed(0)} s`);
  return row;
}

export default async function measureOpsetConversion() {
  const paths = [
    saveModel('transformer', makeTransformer(2000, 64)),
    saveModel('resnet', makeResnet(16, 48)),
    saveModel('deep transformer', makeTransformer(8000, 16)),
    saveModel('440 MB of weights', makeLargeWeightsModel(440)),
  ];
  const rows = [];
  for (const path of paths) for (const opset of [21, 13]) rows.push(await compareConverters(path, opset));
  return rows;
}
