import assert from 'node:assert/strict';
import { test } from 'node:test';
import { makeConstant, makeGraph, makeIfNode, makeNode, makeScalar, makeTensor } from '../support/graphs.mjs';
import { decodeModel } from '../support/onnx.mjs';
import { assertRewrite } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const [x, flag] = [makeTensor('x', [3]), makeTensor('flag', [], 'bool')];
const makeSubgraph = (...nodes) => makeGraph([], nodes, [nodes.at(-1).name]);
const assertCleanup = (pass, nodes, outputs, operators, options) =>
  assertRewrite(server, pass, makeGraph([x, flag], nodes, outputs), operators, options);

test('eliminate-identity removes copies, also before an output and two scopes down', async () => {
  const inner = makeIfNode(
    'inner',
    'flag',
    makeSubgraph(makeNode('t', 'Neg', ['copy'])),
    makeSubgraph(makeNode('e', 'Abs', ['copy']), makeNode('e2', 'Identity', ['e'])),
  );
  const nodes = [
    makeNode('copy', 'Identity', ['x']),
    makeIfNode('y', 'flag', makeSubgraph(inner), makeSubgraph(makeNode('f', 'Exp', ['copy']))),
    makeNode('z', 'Identity', ['y']),
  ];
  await assertCleanup('eliminate-identity', nodes, ['z'], 'Abs Exp If If Neg');
});

test('eliminate-identity keeps the copies that outputs require', async () => {
  const pass = makeSubgraph(makeNode('t', 'Identity', ['x']));
  const nodes = [
    makeNode('a', 'Identity', ['x']),
    makeNode('b', 'Relu', ['x']),
    makeNode('c', 'Identity', ['b']),
    makeIfNode('d', 'flag', pass, pass),
  ];
  await assertCleanup('eliminate-identity', nodes, ['a', 'b', 'c', 'd'], 'Identity Identity Identity Identity If Relu');
});

test('a rewired capture is not shadowed by a body input of the same name', async () => {
  const loopBody = makeGraph(
    [makeTensor('i', [], 'int64'), makeTensor('go', [], 'bool'), x],
    [makeNode('again', 'Identity', ['go']), makeNode('sum', 'Add', ['x', 'copy'])],
    [makeTensor('again', [], 'bool'), makeTensor('sum', [3])],
  );
  const nodes = [
    makeNode('copy', 'Identity', ['x']),
    makeScalar('turns', 3, 'int64'),
    makeNode('start', 'Exp', ['x']),
    makeNode('y', 'Loop', ['turns', '', 'start'], {}, { graphs: { body: loopBody } }),
  ];
  await assertCleanup('eliminate-identity', nodes, ['y'], 'Add Exp Identity Loop');
});

test('cse merges equal nodes and constants, in bodies too', async () => {
  const makeDuplicateNodes = (p) => [
    makeScalar(`${p}1`, 2),
    makeScalar(`${p}2`, 2),
    makeNode(`${p}3`, 'Mul', ['x', `${p}1`]),
    makeNode(`${p}4`, 'Mul', ['x', `${p}2`]),
    makeNode(p, 'Add', [`${p}3`, `${p}4`]),
  ];
  await assertCleanup(
    'cse',
    [
      ...makeDuplicateNodes('a'),
      makeIfNode('b', 'flag', makeSubgraph(...makeDuplicateNodes('t')), makeSubgraph(...makeDuplicateNodes('e'))),
    ],
    ['a', 'b'],
    'Add Add Add If Mul Mul Mul',
  );
});

test('cse does not merge similar nodes that are not equivalent', async () => {
  const makeZeroConstant = (name, data) =>
    makeNode(name, 'Const', [], { value: { dtype: 'float32', shape: [], data } });
  const zeros = [
    makeZeroConstant('plus', 'AAAAAA=='),
    makeZeroConstant('minus', 'AAAAgA=='),
    makeNode('a', 'Div', ['x', 'plus']),
    makeNode('b', 'Div', ['x', 'minus']),
    makeNode('y', 'Sub', ['a', 'b']),
  ];
  await assertCleanup('cse', zeros, ['y'], 'Div Div Sub');
  const shapes = [
    makeConstant('row', [1, 2, 3], [1, 3]),
    makeConstant('column', [1, 2, 3], [3, 1]),
    makeNode('y', 'Add', ['row', 'column']),
  ];
  await assertCleanup('cse', shapes, ['y'], 'Add');
  await assertCleanup('cse', [makeNode('a', 'Relu', ['x']), makeNode('b', 'Relu', ['x'])], ['a', 'b'], 'Relu Relu');
  for (const op of ['RandomUniformLike', 'Mystery'])
    await assertCleanup(
      'cse',
      [makeNode('a', op, ['x']), makeNode('b', op, ['x']), makeNode('y', 'Sub', ['a', 'b'])],
      ['y'],
      `${op} ${op} Sub`,
      { runs: false },
    );
});

test('dce removes dead nodes, then the captures and outer nodes that only those nodes use', async () => {
  const nodes = [
    makeNode('outer', 'Exp', ['x']),
    makeIfNode(
      'y',
      'flag',
      makeSubgraph(makeNode('dead', 'Neg', ['outer']), makeNode('t', 'Abs', ['x'])),
      makeSubgraph(makeNode('e', 'Relu', ['x'])),
    ),
  ];
  await assertCleanup('dce', nodes, ['y'], 'Abs If Relu');
});

test('dce keeps inputs, unknown operators, the sources of control edges and the nodes in `keep`', async () => {
  const nodes = [
    makeNode('print', 'Mystery', ['x']),
    makeNode('first', 'Exp', ['x']),
    makeNode('probe/1', 'Abs', ['x']),
    makeNode('gone', 'Neg', ['x']),
    makeNode('y', 'Relu', ['x'], {}, { after: ['first'] }),
  ];
  const { name } = await assertCleanup(
    { name: 'dce', params: { keep: ['probe/*'] } },
    nodes,
    ['y'],
    'Abs Exp Mystery Relu',
    {
      runs: false,
    },
  );
  assert.equal(decodeModel(await server.exportGraph(name)).graph.input.length, 2);
});

test('passes run inside functions, and dce removes uncalled functions', async () => {
  const makeFunction = (name) =>
    makeGraph(['a'], [makeNode('b', 'Identity', ['a']), makeNode('c', 'Relu', ['b'])], ['c'], {
      name,
      domain: 'local',
    });
  const source = makeGraph([x], [makeNode('y', 'Used', ['x'], {}, { domain: 'local' })], ['y'], {
    functions: [makeFunction('Used'), makeFunction('Unused')],
  });
  await assertRewrite(server, 'eliminate-identity', source, 'Relu Relu Used');
  await assertRewrite(server, 'dce', source, 'Identity Relu Used');
});
