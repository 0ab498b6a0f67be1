import assert from 'node:assert/strict';
import { test } from 'node:test';
import { makeTransformer } from '../bench/models.mjs';
import { makeConstant, makeGraph, makeIfNode, makeNode, makeTensor, makeWeights, Random } from '../support/graphs.mjs';
import { decodeModel, encodeModel } from '../support/onnx.mjs';
import { createRandomGraph, listSeeds } from '../support/random-graph.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const x = [makeTensor('x', [16])];

// Requests the diff in both ways: between two graphs, and between two versions of one graph.
async function diffGraphs(before, after, format = 'json') {
  const [name, other] = [await server.submitGraph(before), await server.submitGraph(after)];
  const requestDiff = async (query) =>
    String(await server.requestBytes('GET', `/v1/graphs/${name}/diff?format=${format}&${query}`));
  const graphDiff = await requestDiff(`other=${other}`);
  await server.submitGraph(after, name);
  const versionDiff = await requestDiff('from=1');
  assert.deepEqual(await server.exportGraph(name), await server.exportGraph(other));
  if (format === 'text') {
    assert.equal(versionDiff, graphDiff);
    return versionDiff;
  }
  const response = JSON.parse(versionDiff);
  assert.deepEqual(JSON.parse(graphDiff).nodes, response.nodes);
  return response;
}

// Renames the nodes and tensors of a JSON graph, in its bodies and functions too.
function renameScope(scope, mapName) {
  const renamePort = (item) =>
    typeof item === 'string' ? item && mapName(item) : { ...item, name: mapName(item.name) };
  const renameSubgraphs = (graphs) => Object.entries(graphs).map(([slot, body]) => [slot, renameScope(body, mapName)]);
  const renameNode = (item) => ({
    ...renamePort(item),
    inputs: item.inputs?.map(renamePort),
    outputs: item.outputs?.map(renamePort),
    after: item.after?.map(renamePort),
    graphs: item.graphs && Object.fromEntries(renameSubgraphs(item.graphs)),
  });
  return {
    ...scope,
    inputs: scope.inputs?.map(renamePort),
    nodes: scope.nodes.map(renameNode),
    outputs: scope.outputs.map(renamePort),
    functions: scope.functions?.map((body) => renameScope(body, mapName)),
  };
}

const addNamePrefix = (name) => `new/${name}`;
const listSemanticChanges = ({ nodes }) =>
  nodes.changed.flatMap(({ name, changes }) =>
    changes
      .filter(({ field }) => !/^(name|output \d+|position)$/.test(field))
      .map(({ field, from, to }) => `${name} ${field}: ${from} -> ${to}`),
  );

function assertOnlyRenames(response, mapName) {
  const { summary, edges, nodes, scopes } = response;
  assert.deepEqual([summary.added, summary.removed, edges.added, edges.removed], [0, 0, [], []]);
  assert.deepEqual([listSemanticChanges(response), Object.values(scopes).flat()], [[], []]);
  assert.ok(summary.renamed > 0);
  for (const { field, from, to } of mapName ? nodes.changed.flatMap(({ changes }) => changes) : [])
    if (field !== 'position') assert.equal(to, mapName(from));
}

test('renaming everything in random graphs reports renames and nothing else', async () => {
  for (const seed of listSeeds(25)) {
    const original = createRandomGraph(seed);
    assertOnlyRenames(await diffGraphs(original, renameScope(original, addNamePrefix)), addNamePrefix);
    // The new names are a permutation of the old names.
    const names = original.nodes.map(({ name }) => name);
    const shuffled = new Random(seed).shuffleItems(names);
    assertOnlyRenames(
      await diffGraphs(
        original,
        renameScope(original, (name) => shuffled[names.indexOf(name)] ?? name),
      ),
    );
  }
});

test('duplicate branches, captures, functions and dead nodes keep their identities in any order', async () => {
  const makeSubgraph = (name, input) => makeGraph([], [makeNode(name, 'Neg', [input])], [name]);
  const makeDuplicateNodes = (input, names) => names.map((name) => makeNode(name, 'Relu', [input]));
  const original = makeGraph(
    [...x, makeTensor('c', [], 'bool')],
    [
      ...makeDuplicateNodes('x', ['a', 'b', 'p', 'q']),
      makeNode('difference', 'Sub', ['a', 'b']),
      makeIfNode('choice', 'c', makeSubgraph('yes', 'p'), makeSubgraph('no', 'q')),
      makeNode('call', 'Twice', ['choice'], {}, { domain: 'local' }),
      makeNode('dead_a', 'Abs', ['a']),
      makeNode('dead_b', 'Abs', ['b'], {}, { after: ['difference'] }),
      makeWeights('unused', [16]),
    ],
    ['difference', 'call'],
    {
      functions: [
        makeGraph(['i'], [...makeDuplicateNodes('i', ['l', 'r']), makeNode('o', 'Div', ['l', 'r'])], ['o'], {
          name: 'Twice',
          domain: 'local',
        }),
      ],
    },
  );
  for (const seed of listSeeds(5)) {
    const other = renameScope(original, addNamePrefix);
    for (const scope of [other, ...other.functions]) scope.nodes = new Random(seed).shuffleItems(scope.nodes);
    assertOnlyRenames(await diffGraphs(original, other), addNamePrefix);
  }
});

test('unused duplicates are matched in order, also in the body of an unused node', async () => {
  const makeShapeNodes = (name) => [makeNode(name, 'Shape', ['r']), makeNode(`${name}_size`, 'Size', [name])];
  const makeSubgraph = (name) =>
    makeGraph([], [...makeShapeNodes(`${name}1`), ...makeShapeNodes(`${name}2`), makeNode(name, 'Neg', ['r'])], [name]);
  const nodes = [
    makeNode('r', 'Relu', ['x']),
    ...makeShapeNodes('a'),
    ...makeShapeNodes('b'),
    makeIfNode('dead', 'c', makeSubgraph('yes'), makeSubgraph('no')),
  ];
  const original = makeGraph([...x, makeTensor('c', [], 'bool')], nodes, ['x']);
  assertOnlyRenames(await diffGraphs(original, renameScope(original, addNamePrefix)), addNamePrefix);
});

test('a renamed ONNX model reports renames and nothing else', async () => {
  const original = makeTransformer(300, 8);
  const model = decodeModel(original);
  const { node: nodes, initializer, input, output, valueInfo } = model.graph;
  for (const item of [...nodes, ...initializer, ...input, ...output, ...valueInfo])
    item.name &&= addNamePrefix(item.name);
  for (const item of nodes)
    for (const side of ['input', 'output']) item[side] = item[side].map((n) => n && addNamePrefix(n));
  const response = await diffGraphs(original, encodeModel(model));
  assertOnlyRenames(response, addNamePrefix);
  assert.equal(response.summary.renamed, response.summary.changed);
});

const makeChain = (editNodes = () => {}) => {
  const nodes = Array.from({ length: 8 }, (_, i) => [
    makeWeights(`w${i}`, [16]),
    makeNode(`m${i}`, 'Mul', [i ? `r${i - 1}` : 'x', `w${i}`]),
    makeNode(`r${i}`, 'Elu', [`m${i}`], { alpha: 1 }),
  ]).flat();
  editNodes((nodeName) => nodes.find(({ name }) => name === nodeName), nodes);
  return makeGraph(x, nodes, [makeTensor('r7', [16])]);
};

test('edits are detected despite a renaming, also between two insertions', async () => {
  const edited = makeChain((findNode, nodes) => {
    for (const position of [1, 6]) {
      nodes.splice(nodes.indexOf(findNode(`r${position}`)), 0, makeNode(`extra${position}`, 'Abs', [`m${position}`]));
      findNode(`r${position}`).inputs = [`extra${position}`];
    }
    findNode('r3').attrs.alpha = 2;
  });
  const response = await diffGraphs(makeChain(), renameScope(edited, addNamePrefix));
  assert.deepEqual([response.summary.added, response.summary.removed], [2, 0]);
  assert.deepEqual(listSemanticChanges(response), [
    'new/r1 input 0: m1 -> new/extra1',
    'new/r3 attribute alpha: 1.0 -> 2.0',
    'new/r6 input 0: m6 -> new/extra6',
  ]);
});

test('consistent names take precedence: swapped duplicates are a rewiring, and a new operator is an edit', async () => {
  const makeTestGraph = (op, inputs) =>
    makeGraph(x, [makeNode('a', 'Relu', ['x']), makeNode('b', 'Relu', ['x']), makeNode('y', op, inputs)], ['y']);
  assert.deepEqual(
    listSemanticChanges(await diffGraphs(makeTestGraph('Sub', ['a', 'b']), makeTestGraph('Sub', ['b', 'a']))),
    ['y input 0: a -> b', 'y input 1: b -> a'],
  );
  assert.deepEqual(
    listSemanticChanges(await diffGraphs(makeTestGraph('Sub', ['a', 'b']), makeTestGraph('Div', ['a', 'b']))),
    ['y op: Sub -> Div'],
  );
});

test('a weight reports its maximum difference, across chunks and dtypes', async () => {
  const measureWeightDistance = async (before, after, dtypes = []) => {
    const makeTestGraph = (values, i) => makeGraph([], [makeConstant('w', values, [values.length], dtypes[i])], ['w']);
    const { nodes } = await diffGraphs(...[before, after].map(makeTestGraph));
    const { largest_difference, at: position, differing } = nodes.changed[0].changes[0];
    return [largest_difference, position, differing];
  };
  const zeros = new Array(20000).fill(0);
  assert.deepEqual(
    await measureWeightDistance(zeros, Object.assign([...zeros], { 5: 0.25, 19000: -0.5 })),
    [0.5, 19000, 2],
  );
  assert.deepEqual(await measureWeightDistance([1, 2049], [1, 2048], ['float32', 'float16']), [1, 1, 1]);
  assert.deepEqual(await measureWeightDistance(['nan', 1], ['nan', 'nan']), ['inf', 1, 1]);
  assert.deepEqual(await measureWeightDistance([1, 2], [1, 2, 3]), [undefined, undefined, undefined]);
});

test('the text format lists the summary, then the semantic changes, then the renames', async () => {
  const makeTestGraph = (size, scale, last, inputs) =>
    makeGraph(
      [makeTensor('x', [size])],
      [
        makeConstant('w', [scale], [1]),
        makeNode('m', 'Mul', ['x', 'w']),
        makeNode(last, 'Abs', ['x']),
        makeNode('y', 'Sum', inputs),
      ],
      [makeTensor('y', [null])],
    );
  assert.equal(
    await diffGraphs(makeTestGraph(4, 1, 'old', ['m', 'old']), makeTestGraph(8, 1.5, 'new', ['m', 'new', 'x']), 'text'),
    `0 added, 0 removed, 3 changed, 1 renamed
weights: 1 changed, by at most 0.5 in w

~ x: float32[8] = Data {index=0}
      output 0 type: float32[4] -> float32[8]
~ w = Const float32[1]{1.5}
      attribute value: float32[1]{1.0} -> float32[1]{1.5}; largest difference 0.5 at 0, 1 of 1 differ
~ y: float32[?] = Sum(m, new, x)
      input 2: none -> x
= Abs  name: old -> new, output 0: old -> new
`,
  );
});
