// Declarative rules: where they apply, where they must not apply, and the remarks that they emit.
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
import { assertRewrite } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const makeRewritePass = (rules, overrides) => ({ name: 'rewrite', params: { rules, ...overrides } });
const x = makeTensor('x', ['n', 4]);
const makeModel = (nodes, outputs = ['y'], overrides = {}) => makeGraph([x], nodes, outputs, overrides);
const assertRuleApplies = (rules, source, operators, options) =>
  assertRewrite(server, makeRewritePass(rules), source, operators, options);
const postPasses = (name, body) => server.requestJson('POST', `/v1/graphs/${name}/passes`, body);

// Checks that a dry run changes nothing, and that its closest match failure has `reason`.
async function assertRuleSkipped(rules, source, reason, overrides) {
  const [report] = (
    await postPasses(await server.submitGraph(source), { passes: [makeRewritePass(rules, overrides)], dry_run: true })
  ).passes;
  assert.equal(report.changed, false);
  assert.match(report.notes[0]?.reason ?? 'no note', reason);
}

const silu = [makeNode('s', 'Sigmoid', ['x']), makeNode('y', 'Mul', ['x', 's'])];
const quickGelu = makeNode('y', 'QuickGelu', ['x'], { alpha: 1 }, { domain: 'com.microsoft' });
const fuseSilu = { name: 'silu', match: silu, replace: quickGelu };

test('a variable binds a float64 only if its float32 approximation is within the tolerance', async () => {
  const scaling = [makeNode('m', 'Mul', ['x', 'k']), makeNode('y', 'Div', ['m', 'j'])];
  const where = { k: { value: '$k' }, j: { value: '$k' } };
  const rule = { match: scaling, where, replace: makeNode('y', 'Identity', ['x']) };
  const makeScaledGraph = (k, j) =>
    makeGraph(
      [makeTensor('x', [2], 'float64')],
      [makeScalar('k', k, 'float64'), makeScalar('j', j, 'float64'), ...scaling],
      ['y'],
    );
  await assertRuleApplies(rule, makeScaledGraph(0.1, 0.1), 'Identity');
  await assertRuleSkipped(rule, makeScaledGraph(1e60, 1e50), /requires "value"/);
  await assertRuleSkipped(rule, makeScaledGraph(1e-60, 1e-50), /requires "value"/);
  await assertRuleSkipped({ ...rule, tolerance: 0 }, makeScaledGraph(0.1, 0.1 + 1e-12), /requires "value"/);
});

test('a match is replaced in either order of a commutative operator, and keeps its name and origins', async () => {
  const nodes = [
    makeNode('g', 'Sigmoid', ['x']),
    makeNode('first', 'Mul', ['g', 'x'], {}, { outputs: ['h'] }),
    makeNode('s', 'Sigmoid', ['h']),
    makeNode('y', 'Mul', ['h', 's']),
  ];
  const { name, report } = await assertRuleApplies(fuseSilu, makeModel(nodes), 'QuickGelu QuickGelu');
  assert.deepEqual(report.stats.rules, { silu: 2 });
  const written = decodeModel(await server.exportGraph(name)).graph.node;
  assert.deepEqual(
    written.map((item) => `${item.name}:${item.output}`),
    ['first:h', 'y:y'],
  );
  const origins = await server.querySql(
    `SELECT c.rule, f.name FROM changes c JOIN origins o USING (graph, version, node)
     JOIN nodes_at f ON f.graph = c.graph AND f.version = 1 AND f.id = o.from_node WHERE c.graph = ? AND c.name = 'first' ORDER BY 2`,
    name,
  );
  assert.deepEqual(origins, [
    ['silu', 'first'],
    ['silu', 'g'],
  ]);
});

test('an operator without a rule is given the type of what it replaces', async () => {
  const rule = { match: silu, replace: makeNode('y', 'Silu', ['x'], {}, { domain: 'acme' }) };
  const { name } = await assertRuleApplies(rule, makeModel([...silu, makeNode('z', 'Neg', ['y'])], ['z']), 'Neg Silu', {
    runs: false,
  });
  const {
    opsetImport,
    graph: { valueInfo },
  } = decodeModel(await server.exportGraph(name));
  assert.deepEqual(
    [opsetImport[1].domain, valueInfo[0].name, valueInfo[0].type.tensorType.shape.dim[0].dimParam],
    ['acme', 'y', 'n'],
  );
});

test('non-commutative operators keep their operand order, and a variable binds one tensor', async () => {
  const rule = { match: [silu[0], makeNode('y', 'Sub', ['x', 's'])], replace: quickGelu };
  await assertRuleSkipped(
    rule,
    makeModel([silu[0], makeNode('y', 'Sub', ['s', 'x'])]),
    /"s" should be produced by Sigmoid, but "x" is Data/,
  );
  await assertRuleSkipped(
    fuseSilu,
    makeModel([makeNode('r', 'Relu', ['x']), makeNode('s', 'Sigmoid', ['r']), silu[1]]),
    /"silu" matches 2 of 2 .*"x" would have to be two different tensors/,
  );
});

test('a value that has other consumers is not erased', async () => {
  const shared = makeModel([...silu, makeNode('z', 'Neg', ['s'])], ['y', 'z']);
  await assertRuleSkipped(fuseSilu, shared, /"s" is also read by "z"/);
  await assertRuleSkipped(fuseSilu, makeModel(silu, ['y', 's']), /"s" is also an output/);
  await assertRuleSkipped(
    fuseSilu,
    makeModel([...silu, makeNode('z', 'Neg', ['x'], {}, { after: ['s'] })], ['y', 'z']),
    /control edge/,
  );
  await assertRuleSkipped(fuseSilu, makeModel(silu), /"s" is kept/, { keep: 's' });
  await assertRuleSkipped(fuseSilu, makeModel(silu), /"y" is kept/, { keep: 'y' });
  await assertRuleApplies({ ...fuseSilu, where: { s: { shared: true } } }, shared, 'Neg QuickGelu Sigmoid');
});

test('a replacement may define an intermediate tensor too, unless that would create a cycle', async () => {
  const match = [makeNode('t', 'Neg', ['a']), makeNode('y', 'Add', ['t', 'b'])];
  const rule = { match, replace: [makeNode('y', 'Sub', ['b', 'a']), makeNode('t', 'Sub', ['y', 'b'])] };
  const makeSource = (from) =>
    makeModel(
      [
        makeNode('t', 'Neg', ['x']),
        makeNode('z', 'Exp', ['t']),
        makeNode('r', 'Relu', [from]),
        makeNode('y', 'Add', ['r', 't']),
      ],
      ['y', 'z'],
    );
  await assertRuleApplies(rule, makeSource('x'), 'Exp Relu Sub Sub');
  await assertRuleSkipped(rule, makeSource('z'), /"t" also feeds the match from outside/);
  await assertRuleSkipped(
    rule,
    makeModel([makeNode('t', 'Neg', ['x']), makeNode('y', 'Add', ['t', 't'])]),
    /would make a cycle/,
  );
});

test('a replacement may use the matched values', async () => {
  const rule = {
    match: [makeNode('e', 'Exp', ['x']), makeNode('y', 'Abs', ['e'])],
    replace: makeNode('y', 'Identity', ['e']),
  };
  await assertRuleApplies(
    rule,
    makeModel([makeNode('e', 'Exp', ['x']), makeNode('a', 'Abs', ['e']), makeNode('y', 'Add', ['a', 'e'])]),
    'Add Exp',
  );
  await assertRuleApplies(rule, makeModel([makeNode('e', 'Exp', ['x']), makeNode('y', 'Abs', ['e'])]), 'Exp');
  const identity = { match: makeNode('y', 'Identity', ['x']), replace: makeNode('y', 'Identity', ['x']) };
  await assertRuleSkipped(identity, makeModel([makeNode('y', 'Identity', ['x'])]), /needs an Identity/);
});

test('attributes must be in the pattern or have their default values, and variables bind them', async () => {
  const makeGeluRule = (attrs) => ({
    match: makeNode('y', 'Gelu', ['x'], attrs),
    replace: makeNode('y', 'Gelu', ['x'], {}, { domain: 'com.microsoft' }),
    once: true,
  });
  await assertRuleApplies(makeGeluRule({ approximate: 'none' }), makeModel([makeNode('y', 'Gelu', ['x'])]), 'Gelu');
  assert.ok(
    (
      await assertRuleApplies(
        makeGeluRule(),
        makeModel([makeNode('y', 'Gelu', ['x'], { approximate: 'none' })]),
        'Gelu',
      )
    ).report.changed,
  );
  const tanh = makeModel([makeNode('y', 'Gelu', ['x'], { approximate: 'tanh' })]);
  await assertRuleSkipped(makeGeluRule(), tanh, /"approximate" of "y" is tanh, but the pattern omits the attribute/);
  await assertRuleSkipped(makeGeluRule({ approximate: 'none' }), tanh, /"approximate" of "y" is tanh, not none/);
  const leakyReluRule = {
    match: makeNode('y', 'LeakyRelu', ['x'], { alpha: '$slope' }),
    where: { $slope: { min: 0, max: 1 } },
    replace: [
      makeNode('k', 'Constant', [], { value_float: '$slope' }),
      makeNode('m', 'Mul', ['x', 'k']),
      makeNode('y', 'Max', ['x', 'm']),
    ],
  };
  for (const attrs of [{}, { alpha: 0.3 }])
    await assertRuleApplies(leakyReluRule, makeModel([makeNode('y', 'LeakyRelu', ['x'], attrs)]), 'Max Mul');
  await assertRuleSkipped(
    leakyReluRule,
    makeModel([makeNode('y', 'LeakyRelu', ['x'], { alpha: 2 })]),
    /"\$slope" is not \{"min":0,"max":1\}/,
  );
});

test('"*" binds the other attributes, and "?" an optional operand', async () => {
  const rule = {
    match: [makeNode('c', 'Conv', ['x', 'w', 'b?'], { '*': '$conv' }), makeNode('y', 'Relu', ['c'])],
    replace: makeNode(
      'y',
      'FusedConv',
      ['x', 'w', 'b?'],
      { '*': '$conv', activation: 'Relu' },
      { domain: 'com.microsoft' },
    ),
  };
  const nodes = [
    makeWeights('w', [2, 2, 3, 3]),
    makeWeights('b', [2]),
    makeNode('c', 'Conv', ['x', 'w', 'b'], { pads: [1, 1, 1, 1] }),
    makeNode('r', 'Relu', ['c']),
    makeNode('d', 'Conv', ['r', 'w'], { strides: [2, 2] }),
    makeNode('y', 'Relu', ['d']),
  ];
  await assertRuleApplies(rule, makeGraph([makeTensor('x', [1, 2, 7, 7])], nodes, ['y']), 'FusedConv FusedConv');
});

test('conditions test dtypes, shapes, constants and use counts', async () => {
  const source = makeGraph(
    [x, makeTensor('v', [1, 1])],
    [
      makeConstant('k', [2, 2, 2, 2], [4]),
      makeNode('m', 'Mul', ['x', 'v']),
      makeNode('y', 'Pow', ['m', 'k']),
      makeNode('z', 'Neg', ['m']),
    ],
    ['y', 'z'],
  );
  const makeRule = (where, overrides) => ({
    match: makeNode('y', 'Pow', ['a', 'e']),
    where,
    replace: makeNode('y', 'Mul', ['a', 'a']),
    ...overrides,
  });
  const satisfiedConditions = [
    { a: { dtype: ['float16', 'float32'], rank: 2, shape: [null, 4], constant: false, uses: 2 } },
    { a: { shape: ['...', '$width'], dtype: '$T' }, e: { shape: ['$width'], dtype: '$T' }, $width: { multiple_of: 2 } },
    { a: { shape: ['$n', { min: 2 }, '...'] }, y: { shape: ['$n', 4] } },
    { e: { filled: 2, constant: true, values: [2, 2, { in: [1, 2] }, 2] } },
    { e: { values: '$all' }, $all: 2 },
  ];
  for (const where of satisfiedConditions) await assertRuleApplies(makeRule(where), source, 'Mul Mul Neg');
  const failing = [
    [{ a: { dtype: 'float16' } }, /"a" requires "dtype": "float16", but is "m" \(float32\[n,4\], read 2 times\)/],
    [{ a: { rank: { min: 3 } } }, /"rank"/],
    [{ a: { shape: [3, 4] } }, /"shape"/],
    [{ a: { shape: [null] } }, /"shape"/],
    [{ a: { shape: ['$n', '$n'] } }, /"\$n" would have to be two different values/],
    [{ a: { uses: 1 } }, /"uses"/],
    [{ a: { constant: true } }, /"constant"/],
    [{ e: { value: 2 } }, /"value"/],
    [{ e: { values: [2, 2, 2, 3] } }, /"values"/],
    [{ e: { filled: 3 } }, /"filled"/],
  ];
  for (const [where, reason] of failing) await assertRuleSkipped(makeRule(where), source, reason);
  await assertRuleSkipped(makeRule({}, { opset: { max: 17 } }), source, /does not apply to opset 21/);
});

test('a constant of the pattern matches within the tolerance', async () => {
  const makeScaleNodes = (factor) => [makeScalar('k', factor), makeNode('y', 'Mul', ['k', 'x'])];
  const rule = { match: makeScaleNodes(0.5), replace: [makeScalar('two', 2), makeNode('y', 'Div', ['x', 'two'])] };
  await assertRuleApplies(rule, makeModel(makeScaleNodes(0.5000001)), 'Div');
  await assertRuleSkipped(rule, makeModel(makeScaleNodes(0.50001)), /is not the constant "k"/);
  await assertRuleApplies({ ...rule, tolerance: 1e-4 }, makeModel(makeScaleNodes(0.50001)), 'Div');
});

test("a constant's value becomes an attribute, and a new constant takes its dtype from CastLike", async () => {
  const leakyReluRule = {
    match: [makeNode('m', 'Mul', ['x', 'k']), makeNode('y', 'Max', ['x', 'm'])],
    where: { k: { value: '$k' } },
    replace: makeNode('y', 'LeakyRelu', ['x'], { alpha: '$k' }),
  };
  const { name } = await assertRuleApplies(
    leakyReluRule,
    makeModel([makeScalar('k', 0.25), makeNode('m', 'Mul', ['k', 'x']), makeNode('y', 'Max', ['m', 'x'])]),
    'LeakyRelu',
  );
  assert.deepEqual(await server.querySql("SELECT count(*) FROM nodes WHERE graph = ? AND op = 'Const'", name), [[0]]);
  const negate = {
    match: makeNode('y', 'Neg', ['x']),
    replace: [makeScalar('one', -1), makeNode('k', 'CastLike', ['one', 'x']), makeNode('y', 'Mul', ['x', 'k'])],
  };
  await assertRuleApplies(
    negate,
    makeGraph([makeTensor('x', [3], 'float64')], [makeNode('y', 'Neg', ['x'])], ['y'], { opset: 13 }),
    'Mul',
  );
  await assertRuleApplies(
    negate,
    makeGraph([makeTensor('x', [3], 'int32')], [makeNode('y', 'Neg', ['x'])], ['y']),
    'CastLike Mul',
  );
});

test('a replacement that changes the type, or that the opset lacks, is skipped', async () => {
  const rule = {
    match: makeNode('y', 'Add', ['x', 'zero']),
    where: { zero: { filled: 0 } },
    replace: makeNode('y', 'Identity', ['x']),
  };
  const makeSource = (shape) =>
    makeModel([
      makeConstant('zero', [0, 0, 0, 0], shape),
      makeNode('a', 'Add', ['x', 'zero']),
      makeNode('y', 'Exp', ['a']),
    ]);
  await assertRuleApplies(rule, makeSource([4]), 'Exp');
  await assertRuleSkipped(rule, makeSource([4, 1, 1]), /would make "a" float32\[n,4\], not float32\[4,n,4\]/);
  await assertRuleSkipped(
    { match: silu, replace: [makeNode('t', 'Tap', ['x'], {}, { domain: 'acme' }), makeNode('y', 'Swish', ['x'])] },
    makeModel(silu),
    /Swish needs opset 24/,
  );
});

test('a replacement with mismatched operands is skipped', async () => {
  const rule = { match: makeNode('y', 'Neg', ['x']), replace: [makeScalar('k', -1), makeNode('y', 'Mul', ['x', 'k'])] };
  await assertRuleSkipped(
    rule,
    makeGraph([makeTensor('x', [3], 'float64')], [makeNode('y', 'Neg', ['x'])], ['y']),
    /float64\[3\] and float32\[\] would be incompatible/,
  );
});

test('rules apply in branches, functions and partitions, and match captured constants', async () => {
  const rule = {
    match: makeNode('y', 'Pow', ['x', 'e']),
    where: { e: { value: 2 } },
    replace: makeNode('y', 'Mul', ['x', 'x']),
  };
  const makeSquareNode = (name) => makeNode(name, 'Pow', ['x', 'two']);
  const makeSubgraph = (name) => makeGraph([], [makeSquareNode(name)], [makeTensor(name, ['n', 4])]);
  const functions = [
    { name: 'F', domain: 'local', inputs: ['x'], nodes: [makeScalar('two', 2), makeSquareNode('f')], outputs: ['f'] },
  ];
  const nodes = [
    makeScalar('two', 2),
    makeIfNode('i', 'c', makeSubgraph('t'), makeSubgraph('e')),
    makeNode('y', 'F', ['i'], {}, { domain: 'local' }),
  ];
  await assertRuleApplies(
    rule,
    makeGraph([x, makeTensor('c', [], 'bool')], nodes, ['y'], { functions }),
    'F If Mul Mul Mul',
  );
  const name = await server.submitGraph(
    makeModel([makeNode('r', 'Relu', ['x']), makeNode('s', 'Sigmoid', ['r']), makeNode('y', 'Mul', ['r', 's'])]),
  );
  await server.runPasses(name, { name: 'partition', params: { unsupported: ['Relu'] } }, makeRewritePass(fuseSilu));
  assert.equal(await server.listOperators(name), 'PartitionedCall QuickGelu Relu');
  const split = makeGraph(
    [x, makeTensor('c', [], 'bool')],
    [
      silu[0],
      makeIfNode(
        'i',
        'c',
        makeGraph([], [silu[1]], [makeTensor('y', ['n', 4])]),
        makeGraph([], [makeNode('e', 'Neg', ['x'])], [makeTensor('e', ['n', 4])]),
      ),
    ],
    ['i'],
  );
  await assertRuleSkipped(fuseSilu, split, /should be produced by Sigmoid/);
});

test('a replacement may have bodies, and a pattern custom operators', async () => {
  const makeBranch = (op) => makeGraph([], [makeNode('t', op, ['a'])], [{ name: 't', dtype: 'float32' }]);
  const rule = {
    match: makeNode('y', 'Pick', ['c', 'a'], {}, { domain: 'acme' }),
    replace: makeIfNode('y', 'c', makeBranch('Neg'), makeBranch('Exp')),
  };
  const source = makeGraph(
    [x, makeTensor('c', [], 'bool')],
    [makeNode('y', 'Pick', ['c', 'x'], {}, { domain: 'acme' })],
    [makeTensor('y', ['n', 4])],
  );
  await assertRuleApplies(rule, source, 'Exp If Neg', { runs: false });
});

test('"nodes" restricts the root nodes of matches', async () => {
  const name = await server.submitGraph(makeModel([makeNode('a', 'Neg', ['x']), makeNode('y', 'Neg', ['a'])]));
  await server.runPasses(
    name,
    makeRewritePass({ match: makeNode('y', 'Neg', ['x']), replace: makeNode('y', 'Abs', ['x']) }, { nodes: 'a' }),
  );
  assert.equal(await server.listOperators(name), 'Abs Neg');
});

test('rules that do not terminate are an error, and a long chain of rewrites is not', async () => {
  const name = await server.submitGraph(makeModel([makeNode('y', 'Relu', ['x'])]));
  const makeUnaryRule = (ruleName, from, ...to) => ({ name: ruleName, match: makeNode('y', from, ['x']), replace: to });
  const grow = makeUnaryRule('grow', 'Relu', makeNode('t', 'Relu', ['x']), makeNode('y', 'Relu', ['t']));
  const loops = [
    [
      [
        makeUnaryRule('there', 'Relu', makeNode('y', 'Abs', ['x'])),
        makeUnaryRule('back', 'Abs', makeNode('y', 'Relu', ['x'])),
      ],
      /the rules loop: the nodes that "(there|back)", "(there|back)" created/,
    ],
    [
      [
        makeUnaryRule('drop', 'Relu', makeNode('y', 'Identity', ['x'])),
        makeUnaryRule('back', 'Identity', makeNode('y', 'Relu', ['x'])),
      ],
      /the rules loop/,
    ],
    [[grow], /the rules loop: the nodes that "grow" created/],
  ];
  for (const [rules, detail] of loops)
    await server.assertError(422, detail, 'POST', `/v1/graphs/${name}/passes`, { passes: [makeRewritePass(rules)] });
  await server.runPasses(name, makeRewritePass({ ...grow, once: true }));
  assert.equal(await server.listOperators(name), 'Relu Relu');
  const chain = Array.from({ length: 500 }, (_, i) => makeNode(`t${i + 1}`, 'Tanh', [`t${i}`]));
  const sink = {
    match: [makeNode('n', 'Neg', ['x']), makeNode('y', 'Tanh', ['n'])],
    replace: [makeNode('t', 'Tanh', ['x']), makeNode('y', 'Neg', ['t'])],
  };
  const { report } = await assertRuleApplies(
    sink,
    makeModel([makeNode('t0', 'Neg', ['x']), ...chain], ['t500']),
    `Neg${' Tanh'.repeat(500)}`,
  );
  assert.deepEqual(report.stats.rules, { 'rule-0': 500 });
});

test('a committed run explains only complete matches, and a dry run lists the closest match first', async () => {
  const name = await server.submitGraph(makeModel([makeNode('m', 'Mul', ['x', 'x']), ...silu], ['m', 'y', 's']));
  const listRemarkNames = async (dry_run) =>
    (await postPasses(name, { passes: [makeRewritePass(fuseSilu)], dry_run })).passes[0].notes.map((note) => note.name);
  assert.deepEqual([await listRemarkNames(true), await listRemarkNames(false)], [['y', 'm'], ['y']]);
});

test('an error names the rule and the field, even if nothing would match', async () => {
  const name = await server.submitGraph(makeModel([makeNode('y', 'Relu', ['x'])]));
  const errorCases = [
    [/rules\[1\] \(bad\): "replace" is missing/, { replace: undefined }],
    [/unknown field "wehre"; did you mean "where"/, { wehre: {} }],
    [/"match": the list of nodes must not be empty/, { match: [] }],
    [/"match": node "y" \(Mul\): the operator needs 2 inputs/, { match: makeNode('y', 'Mul', ['x']) }],
    [/"match": .*must lead to one operator/, { match: [...silu, makeNode('z', 'Neg', ['s'])] }],
    [/"match": .*cycle/, { match: [makeNode('y', 'Neg', ['y'])] }],
    [/"match": .*cannot have "graphs", "after"/, { match: [silu[0], { ...silu[1], after: ['s'] }] }],
    [/"replace": unknown tensor "xx"; did you mean "x"/, { replace: makeNode('y', 'Neg', ['xx']) }],
    [/"replace": the replacement must define "y"/, { replace: makeNode('z', 'Neg', ['x']) }],
    [/"replace": the replacement reads "y"/, { replace: makeNode('z', 'Neg', ['y']) }],
    [/"replace": the replacement defines "x"/, { replace: [makeInt64Vector('x', [1]), makeNode('y', 'Neg', ['x'])] }],
    [/"replace": node "y" \(Elu\): unknown variable "\$a"/, { replace: makeNode('y', 'Elu', ['x'], { alpha: '$a' }) }],
    [
      /"replace": node "k": attribute "value"/,
      { replace: makeNode('k', 'Const', [], { value: makeLiteral([1], [2]) }) },
    ],
    [
      /"replace": the replacement cannot define "s", since the user "n"/,
      {
        match: [silu[0], makeNode('n', 'Neg', ['s']), makeNode('y', 'Abs', ['n'])],
        replace: [makeNode('y', 'Exp', ['n']), makeNode('s', 'Exp', ['y'])],
      },
    ],
    [/"where": unknown tensor "t"/, { where: { t: {} } }],
    [/"where": unknown variable "\$k"/, { where: { $k: 1 } }],
    [/"where": "x": "dtype": .*float33/, { where: { x: { dtype: 'float33' } } }],
    [/"where": "x": "shape": a size is/, { where: { x: { shape: ['n'] } } }],
    [/"where": "x": "uses": unknown field "most"/, { where: { x: { uses: { most: 1 } } } }],
    [/"where": "x": unknown field "dtpye"/, { where: { x: { dtpye: 'float32' } } }],
    [/"tolerance" must be/, { tolerance: 'tight' }],
    [/rules\[1\]: "name": another rule is called "silu"/, { name: 'silu' }],
  ];
  for (const [detail, fields] of errorCases)
    await server.assertError(400, detail, 'POST', `/v1/graphs/${name}/passes`, {
      passes: [makeRewritePass([fuseSilu, { ...fuseSilu, name: 'bad', ...fields }])],
    });
});

test('zero pads do not match a node that is padded by auto_pad', async () => {
  const makeConvNode = (attrs) => makeNode('y', 'Conv', ['x', 'w'], attrs);
  const rule = {
    match: makeConvNode({ pads: [0, 0], '*': '$rest' }),
    replace: makeNode('y', 'Unpadded', ['x', 'w'], {}, { domain: 'own' }),
  };
  const makeSource = (padding) =>
    makeGraph([makeTensor('x', [1, 1, 4])], [makeWeights('w', [1, 1, 3]), makeConvNode({ auto_pad: padding })], ['y']);
  await assertRuleApplies(rule, makeSource('VALID'), 'Unpadded', { runs: false });
  await assertRuleSkipped(rule, makeSource('SAME_UPPER'), /"pads" of "y" is absent/);
});
