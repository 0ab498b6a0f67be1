// The order of inputs and outputs after many steps of one edit, which restores the order only after the last step.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { makeGraph, makeNode, makeTensor, Random } from '../support/graphs.mjs';
import { makeEditPass } from '../support/plans.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const createNames = (prefix, length) => Array.from({ length }, (_, index) => `${prefix}${index}`);

test('added and dropped inputs and outputs keep the order, indices and types of the others', async () => {
  for (let seed = 0; seed < 10; seed++) {
    const random = new Random(seed);
    const tensors = createNames('y', 12);
    const inputs = createNames('u', 6);
    const outputs = tensors.slice(0, 8);
    const declareTensor = (name) => makeTensor(name, [`size_${name}`]);
    const source = makeGraph(
      [makeTensor('x', ['n']), ...inputs.map(declareTensor)],
      tensors.map((name) => makeNode(name, 'Neg', ['x'])),
      outputs.map(declareTensor),
    );
    const name = await server.submitGraph(source);
    const steps = createNames('v', 30).map((newInput) => {
      const kind = random.pickItem(['input', 'output']);
      const list = kind === 'input' ? inputs : outputs;
      const added = kind === 'input' ? newInput : tensors.find((candidate) => !outputs.includes(candidate));
      if (list.length > 1 && (!added || random.nextBoolean(0.5)))
        return { do: `drop_${kind}`, [kind]: list.splice(random.nextInteger(0, list.length - 1), 1)[0] };
      list.push(added);
      return { do: `add_${kind}`, [kind]: declareTensor(added) };
    });
    await server.runPasses(name, makeEditPass(...steps));
    const summary = await server.requestJson('GET', `/v1/graphs/${name}`);
    assert.deepEqual(
      [summary.inputs.slice(1), summary.outputs],
      [inputs.map(declareTensor), outputs.map(declareTensor)],
    );
    const indices = await server.querySql(
      "SELECT attrs ->> 'index' FROM nodes WHERE graph = ? AND op = 'Data' ORDER BY 1",
      name,
    );
    assert.deepEqual(indices.flat(), [...summary.inputs.keys()]);
  }
});
