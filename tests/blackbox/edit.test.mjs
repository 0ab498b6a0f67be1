// The steps of `edit`, and the resulting types.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import {
  makeConstant,
  makeGraph,
  makeIfNode,
  makeInt64Vector,
  makeLiteral,
  makeNode,
  makeScalar,
  makeTensor,
  makeWeights,
} from '../support/graphs.mjs';
import { decodeModel } from '../support/onnx.mjs';
import { assertSameBehaviour, assertSameOutputs, createFeed, runModel } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const makeEditPass = (...steps) => ({ name: 'edit', params: { steps } });
const x = makeTensor('x', ['n', 4]);
const [a, b, y] = [makeNode('a', 'Relu', ['x']), makeNode('b', 'Neg', ['a']), makeNode('y', 'Sigmoid', ['b'])];
const chain = makeGraph([x], [a, b, y], ['y']);
const exportJson = async (name) => JSON.parse(await server.exportGraph(name, 'json'));
const queryControlEdges = async (name) =>
  (
    await server.querySql(
      `SELECT s.name || '>' || d.name FROM edges e JOIN nodes s ON s.graph = e.graph AND s.id = e.src
       JOIN nodes d ON d.graph = e.graph AND d.id = e.dst WHERE e.graph = ? AND kind = 'control' ORDER BY 1`,
      name,
    )
  ).join(' ');

// Lists the values that an ONNX export declares, as in "y 1[n,4]".
async function listDeclaredValues(name, list = 'output') {
  const formatValueInfo = ({ name, type: { tensorType } }) => {
    const sizes = tensorType.shape?.dim.map(({ dimValue, dimParam }) => dimParam || (dimValue ?? '?'));
    return `${name} ${tensorType.elemType}${sizes ? `[${sizes}]` : ''}`;
  };
  return decodeModel(await server.exportGraph(name))
    .graph[list].map(formatValueInfo)
    .join(' ');
}

async function assertEquivalentGraphs(name, other, source) {
  const feeds = [1, 2, 3, 4].map((seed) => createFeed(source, {}, seed));
  const expected = await runModel(await server.exportGraph(other), ...feeds);
  for (const [i, outputs] of (await runModel(await server.exportGraph(name), ...feeds)).entries())
    assertSameOutputs(outputs, expected[i]);
}

// Checks that the edited graph has the operators and the outputs of an equivalent hand-written graph.
async function assertEdit(source, steps, expected) {
  const [name, model] = [await server.submitGraph(source), await server.submitGraph(expected)];
  await server.runPasses(name, makeEditPass(...steps));
  assert.equal(await server.listOperators(name), await server.listOperators(model));
  await assertEquivalentGraphs(name, model, expected);
  return name;
}

test('add and rewire insert a node after a tensor', async () => {
  const added = [makeScalar('two', 2), makeNode('twice', 'Mul', ['a', 'two'])];
  const steps = [
    { do: 'add', nodes: added },
    { do: 'rewire', from: 'a', to: 'twice' },
  ];
  const name = await assertEdit(chain, steps, makeGraph([x], [a, ...added, makeNode('b', 'Neg', ['twice']), y], ['y']));
  assert.deepEqual(
    await server.querySql('SELECT name, change, rule FROM changes WHERE graph = ? AND version = 2 ORDER BY name', name),
    [
      ['b', 'changed', 'rewire'],
      ['twice', 'added', 'add'],
      ['two', 'added', 'add'],
    ],
  );
});

test('an output keeps its name when it is rewired or its node is bypassed', async () => {
  const steps = [
    { do: 'add', nodes: makeNode('e', 'Exp', ['y']) },
    { do: 'rewire', from: 'y', to: 'e' },
  ];
  await assertEdit(
    chain,
    steps,
    makeGraph([x], [a, b, makeNode('s', 'Sigmoid', ['b']), makeNode('y', 'Exp', ['s'])], ['y']),
  );
  const name = await assertEdit(
    chain,
    [{ do: 'bypass', select: 'y' }],
    makeGraph([x], [a, makeNode('y', 'Neg', ['a'])], ['y']),
  );
  assert.equal(await listDeclaredValues(name), 'y 1[n,4]');
  await assertEdit(
    chain,
    [{ do: 'bypass', select: ['a', 'b', 'y'] }],
    makeGraph([x], [makeNode('y', 'Identity', ['x'])], ['y']),
  );
});

test('rewire changes only the selected consumers', async () => {
  const makeSubtractionGraph = (left, right) => makeGraph([x], [a, b, makeNode('y', 'Sub', [left, right])], ['y']);
  await assertEdit(
    makeSubtractionGraph('a', 'b'),
    [{ do: 'rewire', select: 'y', from: 'a', to: 'x' }],
    makeSubtractionGraph('x', 'b'),
  );
  await assertEdit(
    makeSubtractionGraph('a', 'b'),
    [{ do: 'rewire', select: 'y', input: 1, to: 'x' }],
    makeSubtractionGraph('a', 'x'),
  );
  const makeClipGraph = (...bounds) =>
    makeGraph([x], [makeScalar('top', 0.5), makeNode('y', 'Clip', ['x', ...bounds])], ['y']);
  await assertEdit(makeClipGraph(), [{ do: 'rewire', select: 'y', input: 2, to: 'top' }], makeClipGraph('', 'top'));
});

test('replace keeps the id and every field that the step omits', async () => {
  const name = await assertEdit(
    chain,
    [{ do: 'replace', select: 'b', nodes: { op: 'LeakyRelu', attrs: { alpha: 2 } } }],
    makeGraph([x], [a, makeNode('b', 'LeakyRelu', ['a'], { alpha: 2 }), y], ['y']),
  );
  assert.deepEqual(await server.querySql('SELECT name, change FROM changes WHERE graph = ? AND version = 2', name), [
    ['b', 'changed'],
  ]);
  const makeSquareNodes = (from, to) => [makeNode(`${to}t`, 'Tanh', [from]), makeNode(to, 'Mul', [`${to}t`, from])];
  const select = { sql: 'SELECT id FROM nodes WHERE op IN (?, ?)', params: ['Relu', 'Neg'] };
  const replacedTwice = await assertEdit(
    chain,
    [{ do: 'replace', select, nodes: [makeNode('t', 'Tanh', ['$0']), { op: 'Mul', inputs: ['t', '$0'] }] }],
    makeGraph([x], [...makeSquareNodes('x', 'a'), ...makeSquareNodes('a', 'b'), y], ['y']),
  );
  const [[params]] = await server.querySql('SELECT params FROM history WHERE graph = ? AND version = 2', replacedTwice);
  assert.deepEqual(JSON.parse(params).steps[0].select, [2, 3]);
  const ones = makeConstant('b', [1, 1, 1, 1], [4]);
  await assertEdit(chain, [{ do: 'replace', select: 'b', nodes: ones }], makeGraph([x], [a, ones, y], ['y']));
});

test('remove deletes nodes that have no other consumers', async () => {
  await assertEdit(
    chain,
    [
      { do: 'add_output', output: 'a' },
      { do: 'drop_output', output: 'y' },
      { do: 'remove', select: '[by]' },
    ],
    makeGraph([x], [a], ['a']),
  );
});

test('steps set attributes, marks and weights', async () => {
  const makeModel = (attrs, values) =>
    makeGraph(
      [x],
      [makeConstant('w', values, [4]), makeNode('m', 'Mul', ['x', 'w']), makeNode('y', 'HardSigmoid', ['m'], attrs)],
      ['y'],
    );
  const steps = [
    { do: 'set_attr', select: 'y', attrs: { alpha: 1 }, marks: { stream: 2, watchers: [1, 2] } },
    { do: 'delete_attr', select: 'y', attrs: 'beta', marks: ['stream'] },
    { do: 'set_weight', select: 'w', value: makeLiteral([4, 3, 2, 1], [4]) },
  ];
  const name = await assertEdit(makeModel({ beta: 0.1 }, [1, 2, 3, 4]), steps, makeModel({ alpha: 1 }, [4, 3, 2, 1]));
  assert.deepEqual(await server.querySql("SELECT attrs, marks FROM nodes WHERE graph = ? AND name = 'y'", name), [
    ['{"alpha":1.0}', '{"watchers":[1,2]}'],
  ]);
});

test('steps rename nodes and change the inputs', async () => {
  const [unused, gain] = [makeTensor('unused', [1]), makeTensor('gain', [4])];
  const steps = [
    { do: 'rename', tensor: 'x', to: 'pixels' },
    { do: 'rename', tensor: 'y', to: 'score' },
    { do: 'rename', select: 'b', to: 'scale' },
    { do: 'drop_input', input: 'unused' },
    { do: 'add_input', input: gain },
    { do: 'replace', select: 'scale', nodes: { op: 'Mul', inputs: ['$0', 'gain'] } },
  ];
  const expected = makeGraph(
    [{ ...x, name: 'pixels' }, gain],
    [makeNode('a', 'Relu', ['pixels']), makeNode('b', 'Mul', ['a', 'gain']), makeNode('score', 'Sigmoid', ['b'])],
    ['score'],
  );
  const name = await assertEdit({ ...chain, inputs: [unused, x] }, steps, expected);
  assert.equal(await listDeclaredValues(name, 'input'), 'pixels 1[n,4] gain 1[4]');
  assert.equal(
    (await server.requestJson('PUT', `/v1/graphs/${name}`, await server.exportGraph(name, 'json'))).changed,
    false,
  );
});

test('control edges are added and dropped; bypass keeps their order, and remove does not', async () => {
  const name = await server.submitGraph(
    makeGraph([x], [a, b, y, makeNode('p', 'Abs', ['x']), makeNode('q', 'Exp', ['x'])], ['y']),
  );
  await server.runPasses(
    name,
    makeEditPass({ do: 'add_control', select: ['b', 'y'], after: 'p' }, { do: 'add_control', select: 'q', after: 'b' }),
  );
  assert.equal(await queryControlEdges(name), 'b>q p>b p>y');
  await server.runPasses(name, makeEditPass({ do: 'drop_control', select: 'y', after: 'p' }));
  assert.equal(await queryControlEdges(name), 'b>q p>b');
  await server.runPasses(name, makeEditPass({ do: 'bypass', select: 'b' }));
  assert.equal(await queryControlEdges(name), 'a>q p>q p>y');
  await server.runPasses(
    name,
    makeEditPass(
      { do: 'remove', select: 'p' },
      { do: 'add', nodes: { name: 'sync', op: 'NoOp', outputs: [], after: ['y'] } },
    ),
  );
  assert.equal(await queryControlEdges(name), 'a>q y>sync');
});

const makeConditionalGraph = (inner, overrides = []) =>
  makeGraph(
    [x, makeTensor('c', [], 'bool')],
    [
      a,
      ...overrides,
      makeIfNode(
        'y',
        'c',
        makeGraph([], inner, [makeTensor('t', ['n', 4])]),
        makeGraph([], [makeNode('e', 'Abs', ['x'])], [makeTensor('e', ['n', 4])]),
      ),
    ],
    ['y'],
  );

test('steps apply inside bodies, and capture the outer tensors that they use', async () => {
  const source = makeConditionalGraph([makeNode('u', 'Neg', ['x']), makeNode('t', 'Exp', ['u'])]);
  const sum = makeNode('s', 'Add', ['u', 'a']);
  await assertEdit(
    source,
    [
      { do: 'add', nodes: sum },
      { do: 'rewire', from: 'u', to: 's' },
    ],
    makeConditionalGraph([makeNode('u', 'Neg', ['x']), sum, makeNode('t', 'Exp', ['s'])]),
  );
  await assertEdit(
    source,
    [{ do: 'rewire', select: 'u', from: 'x', to: 'a' }],
    makeConditionalGraph([makeNode('u', 'Neg', ['a']), makeNode('t', 'Exp', ['u'])]),
  );
  await assertEdit(source, [{ do: 'bypass', select: 't' }], makeConditionalGraph([makeNode('t', 'Neg', ['x'])]));
});

test('a new node may have bodies', async () => {
  const expected = makeConditionalGraph([makeNode('t', 'Neg', ['a'])]);
  const source = { ...expected, nodes: [a, makeNode('y', 'Abs', ['a'])] };
  await assertEdit(source, [{ do: 'replace', select: 'y', nodes: expected.nodes.at(-1) }], expected);
});

test('a partitioned graph can be edited, and a tensor inside a partition exposed', async () => {
  const name = await server.submitGraph(chain);
  const sum = makeNode('s', 'Add', ['b', 'x']);
  await server.runPasses(name, { name: 'partition', params: { unsupported: ['Relu'] } });
  await server.runPasses(
    name,
    makeEditPass({ do: 'add', nodes: sum }, { do: 'rewire', from: 'b', to: 's' }, { do: 'add_output', output: 'b' }),
  );
  assert.equal(await listDeclaredValues(name), 'y 1[n,4] b 1[n,4]');
  const expected = await server.submitGraph(makeGraph([x], [a, b, sum, makeNode('y', 'Sigmoid', ['s'])], ['y', 'b']));
  await assertEquivalentGraphs(name, expected, chain);
});

test('a weight changes in every partition that has a copy, and a rewire applies to all copies', async () => {
  const makeModel = (values) =>
    makeGraph(
      [x],
      [
        makeConstant('w', values, [4]),
        makeNode('m', 'Mul', ['x', 'w']),
        makeNode('n', 'Neg', ['m']),
        makeNode('r', 'Relu', ['n']),
        makeNode('s', 'Sum', ['r', 'm']),
        makeNode('y', 'Add', ['s', 'w']),
      ],
      ['y'],
    );
  const [name, expected] = [
    await server.submitGraph(makeModel([1, 2, 3, 4])),
    await server.submitGraph(makeModel([4, 3, 2, 1])),
  ];
  await server.runPasses(
    name,
    { name: 'partition', params: { unsupported: ['Relu'] } },
    makeEditPass({ do: 'set_weight', select: 'w', value: makeLiteral([4, 3, 2, 1], [4]) }),
  );
  await assertEquivalentGraphs(name, expected, chain);
  await server.assertError(422, /both inside and outside/, 'POST', `/v1/graphs/${name}/passes`, {
    passes: [makeEditPass({ do: 'rewire', from: 'm', to: 'x' })],
  });
});

test('the copies of a weight are found after a JSON export, and after a rename', async () => {
  const makeModel = (value) => {
    const nodes = ['u', 'v', 'u', 'v'].map((weight, i) => makeNode(`n${i + 1}`, 'Mul', [`n${i}`, weight]));
    return makeGraph(
      [x],
      [makeNode('n0', 'Relu', ['x']), makeScalar('u', value), makeScalar('v', 3), ...nodes],
      ['n4'],
    );
  };
  const [first, expected] = [await server.submitGraph(makeModel(2)), await server.submitGraph(makeModel(7))];
  await server.runPasses(first, { name: 'partition', params: { limits: { nodes: 3 } } });
  const name = await server.submitGraph(await exportJson(first));
  await server.runPasses(
    name,
    makeEditPass(
      { do: 'rename', tensor: 'u', to: 'gain' },
      { do: 'set_weight', select: 'gain', value: makeLiteral([7], []) },
    ),
  );
  await assertEquivalentGraphs(name, expected, chain);
  await server.runPasses(name, 'inline');
  assert.deepEqual(await server.querySql("SELECT count(*) FROM nodes WHERE graph = ? AND op = 'Const'", name), [[2]]);
});

test('a cycle is detected even if the node that created it was removed', async () => {
  const steps = [
    { do: 'rewire', from: 'x', to: 'y' },
    { do: 'bypass', select: 'a' },
    { do: 'add_output', output: 'b' },
  ];
  await server.assertError(422, /cycle/, 'POST', `/v1/graphs/${await server.submitGraph(chain)}/passes`, {
    passes: [makeEditPass(...steps)],
  });
});

test('new sizes and dtypes propagate to every downstream declaration', async () => {
  const makeLayer = (width, ...rest) =>
    makeGraph([x], [makeWeights('w', [4, width]), makeNode('m', 'MatMul', ['x', 'w']), ...rest], ['y']);
  const name = await server.submitGraph(
    makeLayer(2, makeNode('r', 'Relu', ['m']), makeNode('y', 'Cast', ['r'], { to: 1 })),
  );
  await server.runPasses(
    name,
    'infer-shapes',
    makeEditPass({ do: 'set_weight', select: 'w', value: makeWeights('w', [4, 5]).attrs.value }),
  );
  assert.equal(await listDeclaredValues(name, 'valueInfo'), 'm 1[n,5] r 1[n,5]');
  await server.runPasses(name, makeEditPass({ do: 'set_attr', select: 'y', attrs: { to: 6 } }), 'simplify');
  assert.equal(await listDeclaredValues(name), 'y 6[n,5]');
  const [{ y: result }] = await runModel(await server.exportGraph(name), createFeed(chain));
  assert.deepEqual([result.type, result.dims], ['int32', [3, 5]]);
});

test('a change of values that sizes are computed from counts as a change of sizes', async () => {
  const source = makeGraph(
    [makeTensor('x', [6])],
    [makeInt64Vector('k', [2, 3]), makeNode('s', 'Abs', ['k']), makeNode('y', 'Reshape', ['x', 's'])],
    ['y'],
  );
  const name = await server.submitGraph(source);
  await server.runPasses(
    name,
    makeEditPass({ do: 'set_weight', select: 'k', value: makeLiteral([1, -6], [2], 'int64') }),
  );
  assert.equal(await listDeclaredValues(name), 'y 1[1,6]');
  await server.runPasses(
    name,
    makeEditPass({ do: 'set_weight', select: 'k', value: makeLiteral([-6, -1], [2], 'int64') }),
    makeEditPass({ do: 'replace', select: 's', nodes: { op: 'Neg' } }),
  );
  assert.equal(await listDeclaredValues(name), 'y 1[6,1]');
});

test('an unknown operator keeps its declared sizes until its operands change', async () => {
  const custom = makeNode('u', 'Mystery', ['b'], {}, { domain: 'acme', outputs: [makeTensor('u', [2, 4])] });
  const source = makeGraph(
    [makeTensor('x', [2, 4]), makeTensor('z', [7, 4])],
    [a, b, custom, makeNode('y', 'Shape', ['u'])],
    ['y'],
  );
  const name = await server.submitGraph(source);
  await server.runPasses(name, makeEditPass({ do: 'replace', select: 'b', nodes: { op: 'Add', inputs: ['$0', 'x'] } }));
  assert.equal(await listDeclaredValues(name, 'valueInfo'), 'u 1[2,4]');
  await server.runPasses(name, makeEditPass({ do: 'rewire', from: 'x', to: 'z' }), 'simplify');
  assert.equal(await listDeclaredValues(name, 'valueInfo'), 'u 1[?,?]');
  assert.match(await server.listOperators(name), /Shape/);
});

test('a node that becomes a custom operator keeps its type, and its domain is imported', async () => {
  const name = await server.submitGraph(chain);
  await server.runPasses(name, makeEditPass({ do: 'replace', select: 'b', nodes: { op: 'Flip', domain: 'acme' } }));
  assert.equal(await listDeclaredValues(name), 'y 1[n,4]');
  await server.runPasses(
    name,
    makeEditPass({ do: 'import', domain: 'acme', version: 3 }, { do: 'add_output', output: 'b' }),
  );
  assert.equal(await listDeclaredValues(name), 'y 1[n,4] b 1[n,4]');
  assert.deepEqual((await exportJson(name)).opsets.at(-1), { domain: 'acme', version: 3 });
});

test('types change inside bodies too', async () => {
  const name = await server.submitGraph(makeConditionalGraph([makeNode('t', 'Neg', ['x'])]));
  await server.runPasses(
    name,
    makeEditPass(
      { do: 'add', nodes: makeNode('wide', 'Cast', ['x'], { to: 11 }) },
      { do: 'rewire', from: 'x', to: 'wide' },
    ),
  );
  assert.equal(await listDeclaredValues(name), 'y 11[n,4]');
  const [{ y: result }] = await runModel(await server.exportGraph(name), createFeed(makeConditionalGraph([])));
  assert.equal(result.type, 'float64');
});

test('mismatched operands are rejected, and the error names the step that caused them', async () => {
  const nodes = [
    makeWeights('w', [4, 2]),
    makeWeights('v', [2]),
    makeNode('m', 'MatMul', ['x', 'w']),
    makeNode('r', 'Relu', ['m']),
    makeNode('y', 'Add', ['r', 'v']),
  ];
  const makeSetWeightStep = (select, shape) => ({
    do: 'set_weight',
    select,
    value: makeWeights(select, shape).attrs.value,
  });
  const rename = { do: 'rename', select: 'r', to: 'activation' };
  const name = await server.submitGraph(makeGraph([x], nodes, ['y']));
  const assertEditError = (detail, ...steps) =>
    server.assertError(422, detail, 'POST', `/v1/graphs/${name}/passes`, { passes: [makeEditPass(...steps)] });
  await assertEditError(
    /\[0\] \(set_weight\): node "y" \(Add\): the operands float32\[n,3\] and float32\[2\] would be incompatible/,
    makeSetWeightStep('w', [4, 3]),
    rename,
  );
  await assertEditError(/\[1\] \(set_weight\): node "m"/, rename, makeSetWeightStep('w', [5, 2]));
  await assertEditError(/float16\[n,2\] and float32/, {
    do: 'replace',
    select: 'r',
    nodes: { op: 'Cast', attrs: { to: 10 } },
  });
  await server.runPasses(name, { name: 'partition', params: { unsupported: ['Relu'] } });
  await assertEditError(/node "y" \(Add\)/, makeSetWeightStep('w', [4, 3]));
  await server.runPasses(name, makeEditPass(makeSetWeightStep('w', [4, 3]), makeSetWeightStep('v', [3])));
  assert.equal(await listDeclaredValues(name), 'y 1[n,3]');
});

test('an error names the step and the field, and changes nothing', async () => {
  const name = await server.submitGraph({ ...chain, opset: 17 });
  const before = await server.exportGraph(name);
  const errorCases = [
    [400, /\[1\]: a step must be an object/, 'remove'],
    [400, /\[1\]: "do": unknown step "remov"; did you mean "remove"/, { do: 'remov' }],
    [400, /\(remove\): "select" is missing/, { do: 'remove' }],
    [400, /\(remove\): unknown field "selct"/, { do: 'remove', selct: 'a' }],
    [400, /\(bypass\): "select": unknown node "aa"/, { do: 'bypass', select: 'aa' }],
    [400, /\(bypass\): "select": SQL: no such column/, { do: 'bypass', select: { sql: 'SELECT nope FROM nodes' } }],
    [422, /\(bypass\): node "a" \(Elu\): .*"input" 3/, { do: 'bypass', select: 'a', input: 3 }],
    [422, /\(remove\): .*"a" is still read by "b"/, { do: 'remove', select: 'a' }],
    [422, /\(remove\): .*"y" is an output/, { do: 'remove', select: 'y' }],
    [422, /\(remove\): .*use drop_input/, { do: 'remove', select: 'x' }],
    [
      400,
      /\(add\): "nodes": unknown tensor "xx"; did you mean "x"/,
      { do: 'add', nodes: makeNode('n', 'Abs', ['xx']) },
    ],
    [
      400,
      /\(add\): "nodes": node "n" \(Add\): the operator needs 2 inputs/,
      { do: 'add', nodes: makeNode('n', 'Add', ['x']) },
    ],
    [400, /\(add\): "nodes": node "n": attribute "value"/, { do: 'add', nodes: makeConstant('n', [1], [2]) }],
    [422, /\(add\): "nodes": a node named "b" already exists/, { do: 'add', nodes: makeNode('b', 'Abs', ['x']) }],
    [422, /\(replace\): "nodes": .*Gelu needs opset 20/, { do: 'replace', select: 'a', nodes: { op: 'Gelu' } }],
    [
      400,
      /\(replace\): "nodes": .*input 0 is missing/,
      { do: 'replace', select: 'a', nodes: { op: 'Abs', inputs: ['$5'] } },
    ],
    [422, /\[1\] \(rewire\): the graph has a cycle/, { do: 'rewire', from: 'x', to: 'b' }],
    [422, /\[1\] \(add_control\): the graph has a cycle/, { do: 'add_control', select: 'a', after: 'y' }],
    [400, /\(rewire\): give either "from"/, { do: 'rewire', to: 'b' }],
    [
      400,
      /"op" without a "domain": unknown operator "tanh"; did you mean "Tanh"/,
      { do: 'replace', select: 'a', nodes: { op: 'tanh' } },
    ],
    [400, /\(set_attr\): .*"alpha" must be a number/, { do: 'set_attr', select: 'a', attrs: { alpha: 'high' } }],
    [
      422,
      /\(rewire\): .*"from" is "x", which the node does not read/,
      { do: 'rewire', select: 'y', from: 'x', to: 'a' },
    ],
    [
      400,
      /\(delete_attr\): "attrs": unknown attribute "alpah"; did you mean "alpha"/,
      { do: 'delete_attr', select: 'a', attrs: 'alpah' },
    ],
    [422, /\(set_attr\): .*cannot change the attribute "index"/, { do: 'set_attr', select: 'x', attrs: { index: 4 } }],
    [422, /\(set_weight\): .*neither a constant/, { do: 'set_weight', select: 'a', value: makeLiteral([1], []) }],
    [422, /\(rename\): "to": a tensor named "b" already exists/, { do: 'rename', tensor: 'a', to: 'b' }],
    [400, /\(add_input\): "input": .*"dtype"/, { do: 'add_input', input: { name: 'z' } }],
    [422, /\(drop_input\): .*still read by "a"/, { do: 'drop_input', input: 'x' }],
    [422, /\(add_output\): "output": "y" is an output already/, { do: 'add_output', output: 'y' }],
    [400, /\(drop_output\): "output": unknown output "b"/, { do: 'drop_output', output: 'b' }],
    [422, /\(drop_control\): no control edge/, { do: 'drop_control', select: 'y', after: 'a' }],
  ];
  const [first, last] = [
    { do: 'replace', select: 'a', nodes: { op: 'Elu', attrs: { alpha: 2 } } },
    { do: 'rename', select: 'b', to: 'z' },
  ];
  for (const [status, detail, step] of errorCases)
    await server.assertError(status, detail, 'POST', `/v1/graphs/${name}/passes`, {
      passes: [makeEditPass(first, step, last)],
    });
  const untyped = makeEditPass(
    { do: 'add', nodes: makeNode('u', 'Mystery', ['x'], {}, { domain: 'acme' }) },
    { do: 'add_output', output: 'u' },
    last,
  );
  await server.assertError(
    422,
    /\[1\] \(add_output\): "output": the type of "u" cannot be inferred/,
    'POST',
    `/v1/graphs/${name}/passes`,
    { passes: [untyped] },
  );
  assert.deepEqual(await server.exportGraph(name), before);
  await assertSameBehaviour(server, name, [createFeed(chain)]);
});
