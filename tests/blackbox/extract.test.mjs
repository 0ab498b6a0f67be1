import assert from 'node:assert/strict';
import { test } from 'node:test';
import { makeGraph, makeIfNode, makeNode, makeScalar, makeTensor, makeWeights } from '../support/graphs.mjs';
import { decodeModel } from '../support/onnx.mjs';
import { assertSameOutputs, createFeed, runModel } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const makeSubgraph = (...nodes) => makeGraph([], nodes, [nodes.at(-1).name]);
const inputs = [makeTensor('x', ['n', 4]), makeTensor('flag', [], 'bool')];
const functions = [makeGraph(['p'], [makeNode('q', 'Sin', ['p'])], ['q'], { name: 'F', domain: 'local' })];
const line = [
  makeWeights('w', [4]),
  makeNode('a', 'Exp', ['x']),
  makeNode('b', 'Mul', ['a', 'w']),
  makeNode('c', 'F', ['b'], {}, { domain: 'local' }),
  makeNode('d', 'Neg', ['c']),
];
const inner = makeNode('t', 'Add', ['d', 'w']);
const source = makeGraph(
  inputs,
  [...line, makeIfNode('y', 'flag', makeSubgraph(inner), makeSubgraph(makeNode('e', 'Abs', ['a'])))],
  ['y'],
  {
    functions,
  },
);
const makeExtractPass = (params) => ({ name: 'extract', params });

// Runs the extracted graph on the values that the full model computes for its inputs, and compares the outputs.
async function assertExtraction(params, signature, ...passesBefore) {
  const name = await server.submitGraph(source);
  await server.runPasses(name, ...passesBefore, makeExtractPass(params));
  const exported = await server.exportGraph(name);
  const { input, output } = decodeModel(exported).graph;
  assert.equal(
    `${input.map((value) => value.name)} -> ${await server.listOperators(name)} -> ${output.map((value) => value.name)}`,
    signature,
  );
  const feed = createFeed(source);
  const flat = makeGraph(
    inputs,
    [
      ...source.nodes.slice(0, -1),
      inner,
      makeIfNode(
        'y',
        'flag',
        makeSubgraph(makeNode('t2', 'Identity', ['t'])),
        makeSubgraph(makeNode('e', 'Abs', ['a'])),
      ),
    ],
    ['a', 'b', 'c', 'd', 't', 'y'],
    { functions },
  );
  const [all] = await runModel(await server.exportGraph(await server.submitGraph(flat)), feed);
  const [actual] = await runModel(exported, { ...feed, ...all });
  assertSameOutputs(actual, Object.fromEntries(Object.keys(actual).map((key) => [key, all[key]])));
}

test('extracts between tensors, with only the required weights and functions', async () => {
  await assertExtraction({ inputs: ['a'], outputs: ['c'] }, 'a -> F Mul Sin -> c');
  await assertExtraction({ outputs: ['b', 'a'] }, 'x -> Exp Mul -> b,a');
});

test('an extracted If includes the tensors that its branches capture', () =>
  assertExtraction({ inputs: ['c'] }, 'c,flag,x -> Abs Add Exp If Neg -> y'));

test('extracts from inside a branch or a partition', async () => {
  await assertExtraction({ inputs: ['c'], outputs: ['t'] }, 'c -> Add Neg -> t');
  await assertExtraction({ around: 't', steps: 3 }, 'd -> Add -> t');
  await assertExtraction({ inputs: ['a'], outputs: ['d'] }, 'a -> F Mul Neg Sin -> d', {
    name: 'partition',
    params: { limits: { nodes: 3 } },
  });
});

test('extracts one partition by name', () =>
  assertExtraction({ around: 'partition_*', steps: 0 }, 'a -> F Mul Neg Sin -> d', {
    name: 'partition',
    params: { unsupported: ['Exp', 'Abs', 'Add'] },
  }));

test('extracts the nodes within k edges of a node', async () => {
  await assertExtraction({ around: 'c', steps: 0 }, 'b -> F Sin -> c');
  await assertExtraction({ around: { sql: "SELECT id FROM nodes WHERE op = 'F'" } }, 'a -> F Mul Neg Sin -> d');
});

test('the inputs of an extracted loop body become model inputs', async () => {
  const loopBody = makeGraph(
    [makeTensor('i', [], 'int64'), makeTensor('go', [], 'bool'), makeTensor('sum', ['n', 4])],
    [makeNode('again', 'Identity', ['go']), makeNode('more', 'Add', ['sum', 'x'])],
    ['again', 'more'],
  );
  const name = await server.submitGraph(
    makeGraph(
      inputs,
      [makeScalar('turns', 2, 'int64'), makeNode('y', 'Loop', ['turns', '', 'x'], {}, { graphs: { body: loopBody } })],
      ['y'],
    ),
  );
  await server.runPasses(name, makeExtractPass({ outputs: ['more'] }));
  assert.deepEqual((await server.requestJson('GET', `/v1/graphs/${name}`)).inputs, [
    makeTensor('sum', ['n', 4]),
    inputs[0],
  ]);
});

test('invalid requests name their cause and change nothing', async () => {
  const path = `/v1/graphs/${await server.submitGraph(source)}/passes`;
  const assertExtractError = (status, detail, params) =>
    server.assertError(status, detail, 'POST', path, { passes: [makeExtractPass(params)] });
  await assertExtractError(400, /unknown tensor "flags"; did you mean "flag"/, { inputs: ['flags'] });
  await assertExtractError(400, /give either/, { outputs: ['a'], around: 'b' });
  await assertExtractError(422, /"t" is in a body of node "y"/, { outputs: ['t', 'y'] });
  await assertExtractError(422, /in a function; run inline first/, { around: 'q' });
});
