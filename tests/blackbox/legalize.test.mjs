// `legalize`: targets, reports, int64 narrowing and the recorded target. decompose.test.mjs has the decompositions.
import assert from 'node:assert/strict';
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import {
  makeGraph,
  makeIfNode,
  makeInt64Vector,
  makeNode,
  makeScalar,
  makeTensor,
  makeWeights,
  Random,
} from '../support/graphs.mjs';
import { assertRewrite, assertSameBehaviour, createFeed, ort } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const makePass = (params) => ({ name: 'legalize', params });
const x = makeTensor('x', ['n', 4]);
const assertRefused = async (source, params, detail, status = 422) =>
  server.assertError(status, detail, 'POST', `/v1/graphs/${await server.submitGraph(source)}/passes`, {
    passes: [makePass(params)],
  });
const negation = makeGraph([x], [makeNode('y', 'Neg', ['x'])], ['y']);
const blocked = makeGraph(
  [x],
  [
    makeNode('a', 'Sin', ['x']),
    makeNode('b', 'Sin', ['a']),
    makeNode('c', 'Neg', ['b']),
    makeNode('y', 'Pow', ['c', 'x']),
  ],
  ['y'],
);
const narrowTarget = { dtypes: ['float32', 'int32', 'bool'] };

// Resolves to the operators that produce int64, apart from constants.
async function listWideOperators(name) {
  await server.runPasses(name, 'infer-shapes');
  const query =
    "SELECT n.op FROM nodes n JOIN tensors t ON t.graph = n.graph AND t.node = n.id WHERE n.graph = ? AND t.dtype = 'int64' AND n.op NOT IN ('Const', 'Data') ORDER BY n.op";
  return (await server.querySql(query, name)).flat().join(' ');
}

test('the cheapest route that the target allows is taken, and credited to a rule', async () => {
  const { name, report } = await assertRewrite(server, makePass({ unsupported: ['Neg'] }), negation, 'Mul');
  assert.deepEqual(report.stats.rules, { 'decompose-Neg': 1 });
  assert.match(String(await server.requestBytes('GET', `/v1/graphs/${name}/blame?node=y`)), /decompose-Neg/);
  await assertRewrite(server, makePass({ supported: ['Sub'] }), negation, 'Sub');
  await assertRewrite(server, makePass({ supported: ['Neg'] }), negation, 'Neg');
  const leaky = makeGraph([x], [makeNode('y', 'LeakyRelu', ['x'])], ['y']);
  await assertRewrite(server, makePass({ unsupported: ['LeakyRelu'] }), leaky, 'PRelu');
  await assertRewrite(server, makePass({ unsupported: ['LeakyRelu', 'PRelu'] }), leaky, 'Max Mul');
});

test('a rejected operator of constants is folded', async () => {
  const source = makeGraph([x], [makeWeights('w', [40, 4]), makeNode('y', 'Gemm', ['x', 'w'], { transB: 1 })], ['y']);
  await assertRewrite(server, makePass({ supported: ['MatMul'] }), source, 'MatMul');
});

test('bodies are converted, and only the functions with a rejected node are inlined', async () => {
  const makeBody = (op) => makeGraph([], [makeNode(`r${op}`, op, ['x'])], [`r${op}`]);
  const branches = makeGraph(
    [x, makeTensor('c', [], 'bool')],
    [makeIfNode('y', 'c', makeBody('Neg'), makeBody('Relu'))],
    ['y'],
  );
  await assertRewrite(server, makePass({ unsupported: ['Neg'] }), branches, 'If Mul Relu');
  const makeFunction = (name, op) => ({
    name,
    domain: 'local',
    ...makeGraph([{ name: 'a' }], [makeNode('b', op, ['a'])], ['b']),
  });
  const calls = makeGraph(
    [x],
    [makeNode('t', 'F', ['x'], {}, { domain: 'local' }), makeNode('y', 'G', ['t'], {}, { domain: 'local' })],
    ['y'],
    { functions: [makeFunction('F', 'Neg'), makeFunction('G', 'Relu')] },
  );
  await assertRewrite(server, makePass({ unsupported: ['Neg'] }), calls, 'G Mul Relu');
});

test('a failure lists every node with its reason, and a dry run exits with status 2', async () => {
  const target = { unsupported: ['Sin', 'Neg', 'Pow'] };
  await assertRefused(blocked, target, /3 nodes.*Sin.*"a", "b".*Pow.*"y"/s);
  await assertRefused(blocked, target, /its exponent is not one constant/);
  await assertRefused(
    makeGraph([x], [makeNode('y', 'Identity', ['x'])], ['y']),
    { supported: [] },
    /an output of the graph/,
  );
  await assertRefused(negation, { static: true }, /it has a dynamic shape/);
  await assertRefused(negation, { supported: ['Relu'] }, /needs Mul of float32/);
  writeFileSync(join(server.directory, 'blocked.json'), JSON.stringify(blocked));
  assert.equal(server.runCli('submit', 'blocked.json', '--db', 'cli.db', '--name', 'blocked').status, 0);
  const runDry = (list) =>
    server.runCli(
      'run-pass',
      'blocked',
      '--db',
      'cli.db',
      '-p',
      'legalize',
      '--param',
      `unsupported=${JSON.stringify(list)}`,
      '--dry-run',
    );
  assert.deepEqual([runDry(['Neg']).status, runDry(['Sin']).status], [0, 2]);
});

test('`partial` leaves those nodes for partition', async () => {
  const unsupported = ['Sin', 'Neg'];
  const { name, report } = await assertRewrite(
    server,
    makePass({ unsupported, partial: true }),
    blocked,
    'Mul Pow Sin Sin',
  );
  assert.deepEqual(
    report.notes.map((note) => note.name),
    ['a', 'b'],
  );
  assert.deepEqual(
    report.stats.unconverted,
    report.notes.map((note) => note.node),
  );
  await server.runPasses(name, { name: 'partition', params: { unsupported } });
  assert.equal(await server.listOperators(name), 'Mul PartitionedCall Pow Sin Sin');
});

test('invalid parameters are refused', async () => {
  await assertRefused(negation, { dtypes: ['int65'] }, /dtypes\[0\].*int65/, 400);
  await assertRefused(negation, { dtypes: [] }, /must not be empty/, 400);
  await assertRefused(negation, { unsupported: [{}] }, /"op"/, 400);
  await assertRefused(negation, { ranges: { x: [2, 1] } }, /range of "x"/, 400);
  await assertRefused(negation, { ranges: { z: [1, 2] } }, /no input "z"/);
});

test('an entry without an operator matches by the dtype of any operand, or by a dynamic shape', async () => {
  const source = makeGraph(
    [x, makeTensor('i', [2], 'int64'), makeTensor('z', [2, 4])],
    [
      makeNode('rows', 'Gather', ['z', 'i']),
      makeInt64Vector('shape', [8]),
      makeNode('flat', 'Reshape', ['z', 'shape']),
      makeNode('y', 'Relu', ['x']),
    ],
    ['rows', 'flat', 'y'],
  );
  for (const [entry, expected] of [
    [{ operand_dtype: 'int64' }, 'Gather'],
    [{ op: '*', static: false }, 'Relu'],
  ]) {
    const name = await server.submitGraph(source);
    await server.runPasses(name, { name: 'partition', params: { unsupported: [entry] } });
    const query = "SELECT op FROM nodes WHERE graph = ? AND scope = 1 AND op IN ('Gather', 'Reshape', 'Relu')";
    assert.deepEqual(await server.querySql(query, name), [[expected]]);
  }
});

test('indices are narrowed without a range, and the interface is kept', async () => {
  const source = makeGraph(
    [makeTensor('ids', ['n'], 'int64')],
    [
      makeWeights('table', [8, 4]),
      makeInt64Vector('axes', [0]),
      makeNode('batch', 'Unsqueeze', ['ids', 'axes']),
      makeNode('y', 'Gather', ['table', 'batch']),
    ],
    ['y'],
  );
  for (const target of [narrowTarget, { unsupported: [{ operand_dtype: 'int64' }] }]) {
    const { name } = await assertRewrite(server, makePass(target), source, 'Cast Gather Unsqueeze');
    assert.equal(await listWideOperators(name), '');
  }
});

test('arithmetic is narrowed only if the ranges prove that it cannot overflow', async () => {
  const source = makeGraph(
    [makeTensor('i', ['n'], 'int64')],
    [
      makeScalar('factor', 1000, 'int64'),
      makeNode('product', 'Mul', ['i', 'factor']),
      makeNode('y', 'Add', ['product', 'i']),
    ],
    ['y'],
  );
  await assertRefused(source, narrowTarget, /Mul.*cannot provably be narrowed/);
  await assertRefused(source, { ...narrowTarget, ranges: { i: [0, 2147483] } }, /Add.*cannot provably be narrowed/);
  const { name } = await assertRewrite(
    server,
    makePass({ ...narrowTarget, ranges: { i: [-2145338, 2145338] } }),
    source,
    'Add Cast Cast Mul',
  );
  assert.equal(await listWideOperators(name), 'Cast');
  await assertSameBehaviour(server, name, [{ i: new ort.Tensor('int64', [-2145338n, 2145338n], [2]) }]);
});

test('narrowing reaches into a branch', async () => {
  const makeBody = (op) =>
    makeGraph(
      [],
      [makeNode(`i${op}`, op, ['wide', 'wide']), makeNode(`r${op}`, 'Cast', [`i${op}`], { to: 1 })],
      [`r${op}`],
    );
  const source = makeGraph(
    [makeTensor('m', ['n'], 'bool'), makeTensor('c', [], 'bool')],
    [makeNode('wide', 'Cast', ['m'], { to: 7 }), makeIfNode('y', 'c', makeBody('Add'), makeBody('Sub'))],
    ['y'],
  );
  const { name } = await assertRewrite(server, makePass(narrowTarget), source, 'Add Cast Cast Cast If Sub');
  assert.equal(await listWideOperators(name), '');
});

test('random int64 programs keep their results at the bounds of their inputs', async () => {
  let narrowedCount = 0;
  for (let seed = 1; seed <= 60; seed++) {
    const random = new Random(seed);
    const bound = random.pickItem([9, 50000, 2 ** 30, 2 ** 31 - 1]);
    const nodes = [makeScalar('k', random.pickItem([3, 70000, 2 ** 33]), 'int64'), makeScalar('axis', 0, 'int64')];
    const names = ['a', 'b'];
    for (let i = 0; i < 6; i++) {
      const op = random.pickItem(['Add', 'Sub', 'Mul', 'Min', 'Max', 'Neg', 'Abs', 'Div', 'Mod', 'CumSum']);
      const others = { Neg: [], Abs: [], Div: ['k'], Mod: ['k'], CumSum: ['axis'] }[op] ?? [
        random.pickItem([...names, 'k']),
      ];
      nodes.push(makeNode(`t${i}`, op, [random.pickItem(names), ...others]));
      names.push(`t${i}`);
    }
    const name = await server.submitGraph(
      makeGraph(
        ['a', 'b'].map((input) => makeTensor(input, [4], 'int64')),
        nodes,
        names.slice(2),
      ),
    );
    const ranges = { a: [-bound, bound], b: [0, bound] };
    const [report] = (await server.runPasses(name, makePass({ ...narrowTarget, ranges, partial: true }))).passes;
    narrowedCount += report.stats.rules['narrow-int64'] ?? 0;
    const makeInput = (values) => new ort.Tensor('int64', values.map(BigInt), [4]);
    await assertSameBehaviour(server, name, [
      { a: makeInput([-bound, -bound, bound, bound]), b: makeInput([bound, 0, bound, 0]) },
    ]);
  }
  assert.ok(narrowedCount > 100, `${narrowedCount} nodes were narrowed`);
});

test('simplify does not bring back what legalize removed, until the target changes', async () => {
  const source = makeGraph(
    [x],
    [
      makeWeights('w', [4, 4]),
      makeWeights('b', [4]),
      makeNode('product', 'Gemm', ['x', 'w', 'b']),
      makeNode('active', 'Gelu', ['product']),
      makeNode('gated', 'HardSwish', ['active']),
      makeNode('normalized', 'RMSNormalization', ['gated', 'b']),
      makeNode('split', 'Split', ['normalized'], { axis: 1, num_outputs: 2 }, { outputs: ['y', 'z'] }),
    ],
    ['y', 'z'],
    { opset: 23 },
  );
  const removed = ['Gemm', 'Gelu', 'HardSwish', 'RMSNormalization', 'Split'];
  const supported = 'Add Div Erf HardSigmoid MatMul Mul ReduceMean Slice Sqrt'.split(' ');
  for (const target of [{ unsupported: removed }, { supported }]) {
    const name = await server.submitGraph(source);
    await server.runPasses(name, makePass(target));
    await server.runPasses(name, 'simplify');
    assert.deepEqual([...new Set((await server.listOperators(name)).split(' '))], supported);
    await assertSameBehaviour(server, name, [createFeed(source)]);
    await server.runPasses(name, makePass({}), 'simplify');
    assert.match(await server.listOperators(name), /Gemm.*HardSwish.*Split/);
  }
});
