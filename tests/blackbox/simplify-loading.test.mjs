// Results that are valid ONNX must also load in ONNX Runtime, and a pass reports what it skipped.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import {
  makeGraph,
  makeIfNode,
  makeInt64Vector,
  makeNode,
  makeScalar,
  makeTensor,
  makeWeights,
} from '../support/graphs.mjs';
import { decodeModel, makeOnnxModel, makeValueInfo, normalizeMessage } from '../support/onnx.mjs';
import { assertRewrite, assertSameBehaviour, createFeed, ort, runModel } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const flag = makeTensor('flag', [], 'bool');
const createBody = (...nodes) => makeGraph([], nodes, [makeTensor(nodes.at(-1).name)]);
const formatRemarks = (report) => report.notes.map(({ name, reason }) => `${name}: ${reason}`).join('\n');

// Runs `pass`, and compares the outputs with the input "flag" false. Resolves to the operators and the report.
async function runWithFalseFlag(pass, source) {
  const name = await server.submitGraph(source);
  const [report] = (await server.runPasses(name, pass)).passes;
  await assertSameBehaviour(server, name, [{ ...createFeed(source), flag: new ort.Tensor('bool', [0], []) }]);
  assert.equal((await server.runPasses(name, pass)).passes[0].changed, false);
  return { operators: await server.listOperators(name), report };
}

// The then branch reshapes x, of 6 elements, to as many rows as w has.
function createConditionalReshape(rowCount, condition = 'flag') {
  const nodes = [
    makeScalar('no', false, 'bool'),
    makeNode('shape', 'Shape', ['w']),
    makeInt64Vector('first', [0]),
    makeNode('rows', 'Gather', ['shape', 'first']),
    makeInt64Vector('rest', [-1]),
    makeNode('target', 'Concat', ['rows', 'rest'], { axis: 0 }),
    makeIfNode(
      'chosen',
      condition,
      createBody(makeNode('a', 'Reshape', ['x', 'target'])),
      createBody(makeNode('b', 'Neg', ['x'])),
    ),
    makeNode('copy', 'Identity', ['chosen']),
    makeNode('y', 'Abs', ['copy']),
  ];
  return makeGraph([makeTensor('x', [2, 3]), makeTensor('w', [rowCount, 5]), flag], nodes, ['y'], { opset: 18 });
}

test('a node that would fail in an untaken branch keeps its producers, and the rest is simplified', async () => {
  const { operators, report } = await runWithFalseFlag('simplify', createConditionalReshape(4));
  assert.equal(operators, 'Abs Concat Gather If Neg Reshape Shape');
  assert.match(formatRemarks(report), /^a: a runtime would reject the node for the inferred shapes/);
  assert.equal((await runWithFalseFlag('simplify', createConditionalReshape(3))).operators, 'Abs If Neg Reshape');
});

test('with a constant condition, simplify removes the failing branch and fold-constants protects it', async () => {
  const source = createConditionalReshape(4, 'no');
  assert.equal((await runWithFalseFlag('simplify', source)).operators, 'Abs Neg');
  assert.match((await runWithFalseFlag('fold-constants', source)).operators, /Concat/);
});

test('a node that would fail in a function that an untaken branch calls is protected too', async () => {
  const source = createConditionalReshape(4);
  const call = makeNode('a', 'F', ['x', 'target'], {}, { domain: 'local' });
  source.nodes.find(({ op }) => op === 'If').graphs.then_branch = createBody(call);
  source.functions = [
    makeGraph(['p', 'q'], [makeNode('r', 'Reshape', ['p', 'q'])], ['r'], { name: 'F', domain: 'local' }),
  ];
  assert.match((await runWithFalseFlag('simplify', source)).operators, /Concat F/);
});

test('stored shapes do not refine the declarations that a failing node depends on', async () => {
  const failing = createBody(makeWeights('w', [7, 2]), makeNode('a', 'MatMul', ['hidden', 'w']));
  const nodes = [
    makeInt64Vector('order', [1, 0]),
    makeNode('shape', 'Shape', ['x']),
    makeNode('target', 'Gather', ['shape', 'order']),
    makeNode(
      'hidden',
      'Reshape',
      ['x', 'target'],
      {},
      { outputs: [{ ...makeTensor('hidden', [null, null]), listed: true }] },
    ),
    makeIfNode('y', 'flag', failing, createBody(makeNode('b', 'Neg', ['hidden']))),
  ];
  const source = makeGraph([makeTensor('x', [2, 3]), flag], nodes, ['y']);
  for (const pass of ['simplify', 'infer-shapes'])
    assert.match(formatRemarks((await runWithFalseFlag(pass, source)).report), /^a: a runtime would reject the node/m);
});

test('a failure that only a resolved sequence reveals is hidden from inference', async () => {
  const failing = createBody(makeWeights('w', [7, 2]), makeNode('a', 'MatMul', ['item', 'w']));
  const nodes = [
    makeNode('sequence', 'SequenceConstruct', ['x', 'z']),
    makeScalar('index', 0, 'int64'),
    makeNode('item', 'SequenceAt', ['sequence', 'index']),
    makeIfNode('y', 'flag', failing, createBody(makeNode('b', 'Neg', ['item']))),
  ];
  const source = makeGraph([makeTensor('x', [2, 3]), makeTensor('z', [2, 7]), flag], nodes, ['y']);
  const { report } = await runWithFalseFlag('simplify', source);
  assert.ok(report.stats.rules.sequence);
});

test('a folded output does not collide with a tensor of an earlier branch', async () => {
  const nodes = [
    makeIfNode('chosen', 'flag', createBody(makeNode('y', 'Abs', ['x'])), createBody(makeNode('b', 'Neg', ['x']))),
    makeNode('y', 'Shape', ['chosen']),
  ];
  const source = makeGraph([makeTensor('x', [2]), flag], nodes, ['chosen', 'y']);
  assert.equal((await runWithFalseFlag('simplify', source)).operators, 'Abs If Neg');
});

test('before opset 11, branches of different shapes do not get static shapes', async () => {
  const hidden = [
    makeInt64Vector('order', [1, 0]),
    makeNode('shape', 'Shape', ['x']),
    makeNode('target', 'Gather', ['shape', 'order']),
    makeNode('a', 'Reshape', ['x', 'target']),
  ];
  const nodes = [makeIfNode('y', 'flag', createBody(...hidden), createBody(makeNode('b', 'Neg', ['x'])))];
  const createSource = (opset) =>
    makeGraph([makeTensor('x', [2, 3]), flag], nodes, [makeTensor('y', [null, null])], { opset });
  assert.equal((await runWithFalseFlag('simplify', createSource(10))).operators, 'Gather If Neg Reshape Shape');
  assert.equal((await runWithFalseFlag('simplify', createSource(11))).operators, 'If Neg Reshape');
});

test('a view moves into the branches of an If only if it is valid in both', async () => {
  for (const [target, isMoved] of [
    [[0, 0, 0, 1], false],
    [[0, -1], true],
  ]) {
    const squeezing = createBody(makeInt64Vector('axes', [2]), makeNode('a', 'Squeeze', ['x', 'axes']));
    const nodes = [
      makeIfNode('chosen', 'flag', squeezing, createBody(makeNode('b', 'Identity', ['x']))),
      makeInt64Vector('target', target),
      makeNode('y', 'Reshape', ['chosen', 'target']),
    ];
    const { report } = await runWithFalseFlag(
      'simplify',
      makeGraph([makeTensor('x', ['n', 3, 'm']), flag], nodes, ['y']),
    );
    assert.equal('view-into-if' in report.stats.rules, isMoved);
  }
});

test("a Scan's body declares the rank that ONNX Runtime inferred from a removed Reshape", async () => {
  const bodyNodes = [
    makeInt64Vector('target', [2, 5]),
    makeNode('same', 'Reshape', ['row', 'target']),
    makeNode('result', 'Exp', ['same']),
  ];
  const body = makeGraph([makeTensor('row')], bodyNodes, [makeTensor('result')]);
  const nodes = [
    makeWeights('w', [2, 5]),
    makeNode('sequence', 'SequenceConstruct', ['x', 'w']),
    makeNode('rows', 'ConcatFromSequence', ['sequence'], { axis: 0, new_axis: 1 }),
    makeNode('y', 'Scan', ['rows'], { num_scan_inputs: 1 }, { graphs: { body } }),
  ];
  const source = makeGraph([makeTensor('x', [2, 5])], nodes, ['y']);
  const { name } = await assertRewrite(server, 'simplify', source, 'ConcatFromSequence Exp Scan SequenceConstruct');
  const scan = decodeModel(await server.exportGraph(name)).graph.node.at(-1);
  assert.equal(scan.attribute.find(({ g }) => g).g.output[0].type.tensorType.shape.dim.length, 2);
});

test('an integer output is folded to an initializer before opset 9, and to a Constant node from then on', async () => {
  for (const [opset, expectedNodes] of [
    [8, []],
    [9, ['Constant']],
  ]) {
    const source = makeGraph([makeTensor('x', [2, 3])], [makeNode('y', 'Shape', ['x'])], ['y'], { opset });
    const { name } = await assertRewrite(server, 'simplify', source, '');
    assert.deepEqual(
      decodeModel(await server.exportGraph(name)).graph.node.map(({ opType }) => opType),
      expectedNodes,
    );
  }
});

const duplicateNames = makeOnnxModel({
  input: [makeValueInfo('x', 1, [1])],
  node: [
    { name: 'layer', opType: 'Abs', input: ['x'], output: ['a'] },
    { name: 'layer', opType: 'Sqrt', input: ['a'], output: ['b'] },
    { name: 'layer', opType: 'Neg', input: ['b'], output: ['y'] },
  ],
  output: [makeValueInfo('y', 1, [1])],
});
const getNodeNames = async (name) => decodeModel(await server.exportGraph(name)).graph.node.map((item) => item.name);

test('duplicate node names round-trip, and simplify makes them unique even if it changes nothing else', async () => {
  const name = await server.submitGraph(duplicateNames);
  assert.deepEqual(
    normalizeMessage(decodeModel(await server.exportGraph(name))),
    normalizeMessage(decodeModel(duplicateNames)),
  );
  const pass = { name: 'simplify', params: { skip: ['infer-shapes'] } };
  assert.equal((await server.runPasses(name, pass)).passes[0].changed, true);
  const names = await getNodeNames(name);
  assert.deepEqual([names[0], new Set(names).size], ['layer', 3]);
  const [{ y }] = await runModel(await server.exportGraph(name), { x: new ort.Tensor('float32', [-4], [1]) });
  assert.deepEqual([...y.data], [-2]);
  assert.equal((await server.runPasses(name, pass)).passes[0].changed, false);
});

test('among nodes with one name, a node selected by `keep` retains the name', async () => {
  const name = await server.submitGraph(duplicateNames);
  await server.runPasses(name, {
    name: 'simplify',
    params: { keep: { sql: "SELECT id FROM nodes WHERE op = 'Sqrt'" } },
  });
  assert.deepEqual(
    (await getNodeNames(name)).map((text) => text === 'layer'),
    [false, true, false],
  );
});

test('a pass reports why it skipped a graph, a function or a fused body', async () => {
  const negations = [makeNode('a', 'Neg', ['x']), makeNode('y', 'Neg', ['a'])];
  const getPassRemarks = async (source, ...passes) =>
    formatRemarks((await server.runPasses(await server.submitGraph(source), ...passes)).passes.at(-1));
  const createSource = (opset) => makeGraph([makeTensor('x', [2])], negations, ['y'], { opset });
  assert.equal(await getPassRemarks(createSource(21), 'simplify'), '');
  assert.equal(await getPassRemarks(createSource(6), 'dce'), '');
  assert.match(await getPassRemarks(createSource(6), 'simplify'), /^a: .*opset 6.*only opsets 7 to \d+ are/);
  assert.match(await getPassRemarks(createSource(99), 'fold-constants'), /^a: .*opset 99/);
  assert.match(await getPassRemarks(createSource(21), 'fuse', 'simplify'), /rules skip the bodies of fused nodes/);

  const functions = [
    makeGraph(['x'], negations, ['y'], { name: 'F', domain: 'local', opsets: [{ domain: '', version: 99 }] }),
  ];
  const caller = makeGraph([makeTensor('x', [2])], [makeNode('call', 'F', ['x'], {}, { domain: 'local' })], ['call'], {
    functions,
  });
  const notes = await getPassRemarks(caller, 'simplify');
  assert.match(notes, /^a: .*opset 99/m);
  assert.match(
    notes,
    /call: the call is not inlined: the function "\w+" has opset \d+ .*, but the calling graph has opset \d+/,
  );
});
