// A pass must not add a violation of the operator schema, and must accept those that the graph already has.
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
import { assertRewrite } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const x = makeTensor('x', [2, 4]);
const makeEdit = (...steps) => ({ name: 'edit', params: { steps } });
const makeReplacement = (nodes, select = 'y') => makeEdit({ do: 'replace', select, nodes });
const makeAttrEdit = (select, attrs) => makeEdit({ do: 'set_attr', select, attrs });
const makeReluGraph = (opset) => makeGraph([x], [makeNode('y', 'Relu', ['x'])], ['y'], { opset });
const makeBody = (nodes, output) => ({ nodes, outputs: [output] });

async function assertPassRejected(source, pass, message, status = 422) {
  const name = typeof source === 'string' ? source : await server.submitGraph(source);
  await server.assertError(status, message, 'POST', `/v1/graphs/${name}/passes`, { passes: [pass] });
}

test('a node must have the attributes and operands of its opset', async () => {
  const name = await server.submitGraph(makeReluGraph(17));
  const cases = [
    [{ op: 'Cast' }, /node "y" \(Cast\): the attribute "to" is required/],
    [{ op: 'Cast', attrs: { to: 'float16' } }, /"to" must be an integer, and is a string/],
    [{ op: 'Cast', attrs: { to: 99 } }, /"to" is 99, which is not a dtype/],
    [{ op: 'Transpose', attrs: { perm: 1 } }, /"perm" must be a list of integers, and is an integer/],
    [{ op: 'Softmax', attrs: { axsi: 1 } }, /no attribute "axsi" at opset 17; did you mean "axis"\?/],
    [{ op: 'ReduceSum', attrs: { axes: [1] } }, /pass the value as input 1 \("axes"\)/],
    [{ op: 'Relu', attrs: { cost: 1 } }, /use a mark/],
    [{ op: 'Unsqueeze' }, /input 1 \("axes"\) is required at opset 17/],
    [
      [makeInt64Vector('axes', [1]), { op: 'ReduceMean', inputs: ['x', 'axes'] }],
      /2 inputs, and takes at most 1 at opset 17/,
    ],
    [[makeInt64Vector('k', [1]), { op: 'TopK', inputs: ['x', 'k'] }], /output 1 \("Indices"\) is required/],
    [{ op: 'Gelu' }, /Gelu needs opset 20, and the graph has 17/],
    [{ op: 'Upsample' }, /Upsample was removed in opset 10/],
    [{ op: 'Constant', inputs: [] }, /exactly one value, and has 0/],
    [{ op: 'GroupNorm', domain: 'com.microsoft', inputs: ['x', 'x', 'x'] }, /"activation" is required/],
  ];
  for (const [nodes, message] of cases) await assertPassRejected(name, makeReplacement(nodes), message);
  const constant = makeNode('shape', 'Constant', [], { value_ints: ['rows', 'columns'] });
  const rules = { match: makeNode('y', 'Relu', ['x']), replace: [constant, makeNode('y', 'Reshape', ['x', 'shape'])] };
  await assertPassRejected(
    name,
    { name: 'rewrite', params: { rules } },
    /must be a list of integers, and is a list of str/,
  );
  // Only the result of all steps has to be valid.
  await server.runPasses(
    name,
    makeEdit(...makeReplacement({ op: 'Cast' }).params.steps, ...makeAttrEdit('y', { to: 7 }).params.steps),
  );
  assert.equal(await server.listOperators(name), 'Cast');
});

test('dtypes must satisfy the constraints of the opset', async () => {
  const name = await server.submitGraph(makeReluGraph(17));
  const cases = [
    [{ op: 'Not' }, /node "y" \(Not\): input 0 \("X"\) is float32, and opset 17 allows only bool/],
    [{ op: 'Gather', inputs: ['x', 'x'] }, /input 1 \("indices"\) is float32, and opset 17 allows only int32, int64/],
    [{ op: 'Cast', attrs: { to: 17 } }, /output 0 \("output"\) is float8e4m3fn/],
    [{ op: 'SequenceLength' }, /is float32, and opset 17 allows only sequence\(tensor\)/],
    [[makeNode('s', 'SequenceConstruct', ['x']), { op: 'Relu', inputs: ['s'] }], /is sequence\(float32\)/],
    [[makeScalar('low', 0, 'float64'), { op: 'Clip', inputs: ['x', 'low'] }], /same type, and are float32 and float64/],
  ];
  for (const [nodes, message] of cases) await assertPassRejected(name, makeReplacement(nodes), message);
});

test('a changed dtype is checked at unchanged consumers, in branches and in functions', async () => {
  const cast = makeNode('c', 'Cast', ['x'], { to: 11 });
  const toInteger = makeAttrEdit('c', { to: 7 });
  const chain = [cast, makeNode('n', 'Neg', ['c']), makeNode('y', 'Sqrt', ['n'])];
  await assertPassRejected(makeGraph([x], chain, ['y']), toInteger, /node "y" \(Sqrt\): input 0 \("X"\) is int64/);
  const makeConditionalGraph = (thenNode, elseNode) =>
    makeGraph(
      [x, makeTensor('p', [], 'bool')],
      [cast, makeIfNode('y', 'p', makeBody([thenNode], 't'), makeBody([elseNode], 'e'))],
      ['y'],
    );
  await assertPassRejected(
    makeConditionalGraph(makeNode('t', 'Neg', ['c']), makeNode('e', 'Sqrt', ['c'])),
    toInteger,
    /node "e" \(Sqrt\)/,
  );
  await assertPassRejected(
    makeConditionalGraph(makeNode('t', 'Neg', ['c']), makeNode('e', 'Cast', ['x'], { to: 11 })),
    toInteger,
    /node "y" \(If\): output 0 is float64 in else_branch and int64 in then_branch/,
  );
  const functions = [
    { name: 'F', domain: 'local', inputs: ['a'], nodes: [makeNode('r', 'Sqrt', ['a'])], outputs: ['r'] },
  ];
  const calls = [
    cast,
    makeNode('y', 'F', ['c'], {}, { domain: 'local' }),
    makeNode('z', 'F', ['x'], {}, { domain: 'local' }),
  ];
  await assertPassRejected(makeGraph([x], calls, ['y', 'z'], { functions }), toInteger, /node "r" \(Sqrt\)/);
  const rewired = makeGraph([x, makeTensor('i', [2, 4], 'int32')], chain, ['y']);
  await assertPassRejected(rewired, makeEdit({ do: 'rewire', from: 'c', to: 'i' }), /node "y" \(Sqrt\): .* is int32/);
});

test('sizes must be compatible, except in a branch', async () => {
  const reshape = [makeInt64Vector('shape', [8]), makeNode('y', 'Reshape', ['x', 'shape'])];
  const setShape = makeEdit({ do: 'set_weight', select: 'shape', value: { dtype: 'int64', shape: [1], values: [7] } });
  await assertPassRejected(makeGraph([x], reshape, ['y']), setShape, /node "y" \(Reshape\)/);
  const body = [makeNode('r', 'Reshape', ['a', 'b'])];
  const functions = [{ name: 'F', domain: 'local', inputs: ['a', 'b'], nodes: body, outputs: ['r'] }];
  const call = makeNode('z', 'F', ['x', 'shape'], {}, { domain: 'local' });
  await assertPassRejected(
    makeGraph([x], [reshape[0], call], ['z'], { functions }),
    setShape,
    /node "z" \(F\).*would be incompatible/,
  );
  const branch = makeIfNode('z', 'p', makeBody(reshape, 'y'), makeBody([makeNode('e', 'Neg', ['x'])], 'e'));
  const { passes } = await server.runPasses(
    await server.submitGraph(makeGraph([x, makeTensor('p', [], 'bool')], [branch], ['z'])),
    setShape,
  );
  assert.equal(passes[0].changed, true);
});

test('what ONNX Runtime accepts beyond the specification is accepted', async () => {
  const scale = makeWeights('scale', [4]);
  const makeNormalization = (op) =>
    makeGraph([x], [scale, makeNode('n', op, ['x', 'scale']), makeNode('y', 'Relu', ['n'])], ['y'], { opset: 12 });
  const source = makeNormalization('LayerNormalization');
  const sameNode = { op: 'LayerNormalization', attrs: { axis: -1, ignored: 1 } };
  await assertRewrite(server, makeReplacement(sameNode, 'n'), source, 'LayerNormalization Relu');
  await assertRewrite(server, makeAttrEdit('y', { __note: 1 }), source, 'LayerNormalization Relu');
});

const invalidNodes = [
  makeNode('i', 'Identity', ['x']),
  makeNode('a', 'Not', ['i']),
  makeNode('b', 'Cast', ['i']),
  makeNode('c', 'Gelu', ['i'], { cost: 3 }),
  makeWeights('w', [3]),
  makeNode('d', 'Add', ['i', 'w']),
  makeNode('y', 'Relu', ['i'], { cost: 3 }),
];
const invalidGraph = makeGraph([x], invalidNodes, ['a', 'b', 'c', 'd', 'y'], { opset: 17 });

test('a graph that is submitted with violations round-trips, and passes run on it', async () => {
  const name = await server.submitGraph(invalidGraph);
  const exported = await server.exportGraph(name);
  assert.deepEqual(await server.exportGraph(await server.submitGraph(exported)), exported);
  const partition = { name: 'partition', params: { limits: { nodes: 2 } } };
  const steps = [
    makeEdit({ do: 'add', nodes: makeNode('extra', 'Neg', ['x']) }, { do: 'rewire', from: 'i', to: 'extra' }),
    makeAttrEdit('c', { cost: 4 }),
  ];
  const { passes } = await server.runPasses(name, ...steps, partition, 'inline', 'simplify');
  assert.deepEqual(
    passes.map((report) => report.changed),
    [true, true, true, true, true],
  );
  assert.equal(await server.listOperators(name), 'Add Cast Gelu Neg Not Relu');
});

test('inlining copies the violations of a function', async () => {
  const body = [makeNode('n', 'Not', ['a']), makeNode('r', 'Relu', ['n'], { cost: 1 })];
  const functions = [{ name: 'F', domain: 'local', inputs: ['a'], nodes: body, outputs: ['r'] }];
  const name = await server.submitGraph(
    makeGraph([x], [makeNode('y', 'F', ['x'], {}, { domain: 'local' })], ['y'], { functions }),
  );
  await server.runPasses(name, 'inline');
  assert.equal(await server.listOperators(name), 'Not Relu');
});

test('an existing violation does not permit a new one', async () => {
  const name = await server.submitGraph(invalidGraph);
  await assertPassRejected(name, makeReplacement({ op: 'Cast' }), /node "y" \(Cast\): the attribute "to" is required/);
  await assertPassRejected(
    name,
    makeEdit({ do: 'add', nodes: makeNode('extra', 'Not', ['x']) }),
    /node "extra" \(Not\)/,
  );
  await assertPassRejected(name, makeAttrEdit('y', { price: 1 }), /no attribute "price"/);
});

test('a misspelled operator is an error that suggests the known one', async () => {
  const nodes = [makeNode('flatten', 'Flatten', ['x']), makeNode('y', 'Relu6', ['flatten'], {}, { domain: 'vendor' })];
  const name = await server.submitGraph(makeGraph([x], nodes, ['y']));
  const makePartition = (params) => ({ name: 'partition', params });
  const makeRewrite = (match, replace) => ({ name: 'rewrite', params: { rules: { match, replace } } });
  const contrib = { domain: 'com.microsoft' };
  const cases = [
    [makePartition({ unsupported: ['flatten'] }), 'Flatten'],
    [makePartition({ supported: ['Relu', 'Sofmtax'] }), 'Softmax'],
    [makePartition({ unsupported: [{ op: 'BatchNormalisaton', rank: 4 }] }), 'BatchNormalization'],
    [makePartition({ unsupported: [{ op: 'fastgelu', ...contrib }] }), 'FastGelu'],
    [makePartition({ unsupported: ['relu6'] }), 'Relu6'],
    [makePartition({ unsupported_nodes: { sql: "SELECT id FROM nodes WHERE op IN ('Flatten', 'Rleu')" } }), 'Relu'],
    [
      makePartition({
        unsupported_nodes: { sql: 'SELECT id FROM nodes n WHERE name != ? AND n.op = ?', params: ['add', 'flatten'] },
      }),
      'Flatten',
    ],
    [makeRewrite(makeNode('y', 'flatten', ['x']), makeNode('y', 'Identity', ['x'])), 'Flatten'],
    [makeRewrite(makeNode('y', 'Flatten', ['x']), makeNode('y', 'QuikGelu', ['x'], {}, contrib)), 'QuickGelu'],
    [makeReplacement({ op: 'Normaliser', domain: 'ai.onnx.ml' }), 'Normalizer'],
  ];
  for (const [pass, expected] of cases)
    await assertPassRejected(name, pass, new RegExp(`did you mean "${expected}"\\?`), 400);
  const accepted = ['Relu6', 'QAttention', { op: 'flatten', domain: 'vendor' }, 'VendorOperator'];
  const selection = { sql: "SELECT id FROM nodes WHERE lower(op) = 'relu' OR op = 'Relu6' AND name = 'flatten'" };
  const { passes } = await server.runPasses(
    name,
    makePartition({ unsupported: accepted, unsupported_nodes: selection }),
  );
  assert.deepEqual(passes[0].stats.unknown_operators, ['flatten', 'VendorOperator']);
});

test('the operators of opset 27 have shapes and FLOPs, and its graphs are simplified', async () => {
  const inputs = [
    makeTensor('q', [2, 5, 32]),
    makeTensor('k', [2, 5, 16]),
    makeTensor('v', [2, 5, 12]),
    makeTensor('past', [2, 2, 8, 6]),
  ];
  const nodes = [
    makeNode(
      'attention',
      'LinearAttention',
      ['q', 'k', 'v', 'past'],
      { q_num_heads: 4, kv_num_heads: 2, update_rule: 'linear' },
      { outputs: ['a', 'state'] },
    ),
    makeNode('i', 'Identity', ['a']),
    makeWeights('w', [5, 1, 4]),
    makeNode('conv', 'CausalConvWithState', ['i', 'w'], {}, { outputs: ['y', 'carry'] }),
  ];
  const name = await server.submitGraph(makeGraph(inputs, nodes, ['y', 'state', 'carry'], { opset: 27 }));
  const { passes, after } = await server.runPasses(name, 'simplify');
  assert.deepEqual(passes[0].notes ?? [], []);
  assert.equal(await server.listOperators(name), 'CausalConvWithState LinearAttention');
  const { outputs } = await server.requestJson('GET', `/v1/graphs/${name}`);
  assert.deepEqual(
    outputs.map((output) => output.shape),
    [
      [2, 5, 24],
      [2, 2, 8, 6],
      [2, 5, 3],
    ],
  );
  assert.equal(after.flops, 2 * 8 * 10 * (24 + 12) + 2 * 4 * 10 * 24);
  await assertPassRejected(name, 'shard', /the graph cannot be sharded/);
});

test('a pass that requires shapes reports once that the opset is not supported', async () => {
  const nodes = [makeNode('a', 'Neg', ['x']), makeNode('y', 'Neg', ['a'])];
  for (const opset of [6, 28]) {
    const name = await server.submitGraph(makeGraph([x], nodes, ['y'], { opset }));
    const { passes } = await server.runPasses(name, 'simplify', 'infer-shapes', 'dce');
    const pattern = new RegExp(`the graph has opset ${opset}, and only opsets 7 to 27 are supported`);
    const noteCounts = passes.map((report) => (report.notes ?? []).filter((note) => pattern.test(note.reason)).length);
    assert.deepEqual(noteCounts, [1, 1, 0]);
  }
});
