// Times one-node edits of a large graph, each the first request after a submit, and as a fraction of the submit time.
import { countElements, makeLiteral } from '../../support/graphs.mjs';
import { decodeModel } from '../../support/onnx.mjs';
import { measureMilliseconds, runWithServer, saveModel, uploadModel } from '../harness.mjs';
import { makeTransformer } from '../models.mjs';

export default async function measureEdits() {
  const bytes = makeTransformer(200000, 8);
  const path = saveModel('edit', bytes);
  const { node, initializer } = decodeModel(bytes).graph;
  const lastNodes = node.slice(-400);
  const [relu, softmax, product, mean] = ['Relu', 'Softmax', 'MatMul', 'ReduceMean'].map((op) =>
    lastNodes.find(({ opType }) => opType === op),
  );
  const shape = initializer.find(({ name }) => name === product.input[1]).dims.map(Number);
  const steps = {
    replace: { do: 'replace', select: relu.name, nodes: { op: 'Tanh' } },
    set_attr: { do: 'set_attr', select: softmax.name, attrs: { axis: 2 } },
    bypass: { do: 'bypass', select: relu.name },
    set_weight: {
      do: 'set_weight',
      select: product.input[1],
      value: makeLiteral(Array(countElements(shape)).fill(0.5), shape),
    },
    rename: { do: 'rename', tensor: relu.output[0], to: 'activation' },
    'set_attr that may change a shape': { do: 'set_attr', select: mean.name, attrs: { keepdims: 1 } },
    add_output: { do: 'add_output', output: relu.output[0] },
  };
  const rows = [];
  for (const [name, step] of Object.entries(steps)) {
    await runWithServer(async (server) => {
      const row = { step: name, 'submit ms': await measureMilliseconds(() => uploadModel(server, path)) };
      row['edit ms'] = await measureMilliseconds(() =>
        server.runPasses('g', { name: 'edit', params: { steps: [step] } }),
      );
      rows.push({ ...row, 'submit / edit': row['submit ms'] / row['edit ms'] });
    });
  }
  return rows;
}
