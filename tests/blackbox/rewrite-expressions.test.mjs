// Alternatives of operators and arithmetic on variables in users' rules.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { makeGraph, makeNode, makeTensor } from '../support/graphs.mjs';
import { assertRewrite } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const makePass = (...rules) => ({ name: 'rewrite', params: { rules } });
const makeChain = (ops, shape = ['n', 4], attrs = {}) =>
  makeGraph(
    [makeTensor('t0', shape)],
    ops.map((op, i) => makeNode(`t${i + 1}`, op, [`t${i}`], attrs)),
    [`t${ops.length}`],
  );
const assertInvalid = async (rule, detail) =>
  server.assertError(400, detail, 'POST', `/v1/graphs/${await server.submitGraph(makeChain(['Relu']))}/passes`, {
    passes: [makePass(rule)],
  });

test('a list of operators matches each of them, under one rule name', async () => {
  const rule = {
    name: 'drop-abs',
    match: [makeNode('a', ['Relu', 'Sigmoid'], ['x']), makeNode('y', 'Abs', ['a'])],
    replace: makeNode('y', 'Identity', ['a']),
  };
  const source = makeChain(['Relu', 'Abs', 'Sigmoid', 'Abs', 'Neg', 'Abs']);
  const { report } = await assertRewrite(server, makePass(rule), source, 'Abs Neg Relu Sigmoid');
  assert.deepEqual(report.stats.rules, { 'drop-abs': 2 });
});

test('a variable operator is the same throughout the match and the replacement', async () => {
  const rule = {
    match: [makeNode('a', '$f', ['x']), makeNode('y', '$f', ['a'])],
    where: { $f: { in: ['Relu', 'Floor'] } },
    replace: makeNode('y', '$f', ['x']),
  };
  await assertRewrite(server, makePass(rule), makeChain(['Floor', 'Floor', 'Relu', 'Relu']), 'Floor Relu');
  await assertRewrite(server, makePass(rule), makeChain(['Floor', 'Relu']), 'Floor Relu');
  await assertInvalid({ ...rule, where: {} }, /"op" must be a name/);
  await assertInvalid({ ...rule, match: makeNode('y', [], ['x']) }, /non-empty list/);
});

test('a replacement computes attributes and constants from variables', async () => {
  const merge = {
    match: [makeNode('a', 'LeakyRelu', ['x'], { alpha: '$p' }), makeNode('y', 'LeakyRelu', ['a'], { alpha: '$q' })],
    where: { '$(min($p, $q))': { min: 0 } },
    replace: makeNode('y', 'LeakyRelu', ['x'], { alpha: '$($p * $q)' }),
  };
  const makeLeakyChain = (alpha) => makeChain(['LeakyRelu', 'LeakyRelu'], ['n', 4], { alpha });
  await assertRewrite(server, makePass(merge), makeLeakyChain(0.5), 'LeakyRelu');
  await assertRewrite(server, makePass(merge), makeLeakyChain(-0.5), 'LeakyRelu LeakyRelu');
  const flatten = {
    match: makeNode('y', 'Flatten', ['x']),
    where: { x: { shape: [null, '$h', '$w'] } },
    replace: [
      makeNode('shape', 'Constant', [], { value_ints: '$([-1, $h * $w])' }),
      makeNode('y', 'Reshape', ['x', 'shape']),
    ],
  };
  await assertRewrite(server, makePass(flatten), makeChain(['Flatten'], ['n', 2, 3]), 'Reshape');
  await assertRewrite(server, makePass(flatten), makeChain(['Flatten'], ['n', 'm', 3]), 'Flatten');
});

test('expressions follow the usual precedence, and compare symbolic sizes', async () => {
  const source = makeChain(['Transpose'], ['n', 'n', 7], { perm: [0, 1, 2] });
  const makeRule = (where) => ({
    match: makeNode('y', 'Transpose', ['x'], { perm: '$perm' }),
    where: { x: { shape: ['$n', null, '$w'] }, ...where },
    replace: makeNode('y', 'Sum', ['x']),
  });
  for (const [expression, value] of Object.entries({
    '1 + 2 * $w - 3': 12,
    '-$w // 2': -4,
    '-$w % 4': 1,
    '$w / 2': 3.5,
    'sqrt(($w + 2))': 3,
    'max($perm[-1], $perm[1])': 2,
    '$n + 1 - $n': 1,
  })) {
    await assertRewrite(server, makePass(makeRule({ [`$(${expression})`]: value })), source, 'Sum');
    await assertRewrite(server, makePass(makeRule({ [`$(${expression})`]: value + 1 })), source, 'Transpose');
  }
  for (const expression of ['$w // 0', '$w / 0', '$perm[3]', '$perm', '$n'])
    await assertRewrite(server, makePass(makeRule({ [`$(${expression})`]: {} })), source, 'Transpose');
  await assertRewrite(server, makePass(makeRule({ y: { shape: ['$(2 * $n - $n)', null, '$($w)'] } })), source, 'Sum');
  await assertRewrite(server, makePass(makeRule({ y: { shape: ['$(2 * $n)', null, null] } })), source, 'Transpose');
  await assertInvalid(makeRule({ '$($w +)': 1 }), /expression "\$\(\$w \+\)": expected a number/);
  await assertInvalid(makeRule({ '$($width)': 1 }), /variable.*\$width/);
  await assertInvalid(makeRule({ [`$(${'('.repeat(40)}1`]: 1 }), /nested more than 32/);
});
