// fuse on ordinary models, and the other passes on its results.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { makeTransformer } from '../bench/models.mjs';
import {
  makeGraph,
  makeIfNode,
  makeInt64Vector,
  makeNode,
  makeScalar,
  makeTensor,
  makeWeights,
} from '../support/graphs.mjs';
import { assertPartsOutputs } from '../support/parts.mjs';
import { assertRewrite, assertSameBehaviour, assertSameOutputs, createFeed, runModel } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const x = makeTensor('x', ['n', 4]);
const makePass = (name, params) => ({ name, params });
const formatRemarks = (report) => (report.notes ?? []).map(({ name, reason }) => `${name}: ${reason}`).join('\n');
const makeBiasReluGraph = (input = x) =>
  makeGraph(
    [input],
    [makeWeights('w', [4]), makeNode('sum', 'Add', ['x', 'w']), makeNode('y', 'Relu', ['sum'])],
    ['y'],
  );

// Lists the operators of each outermost fused graph or kernel.
async function listFusedGroups(name) {
  const listNestedOperators = (scope) =>
    scope.nodes.flatMap((item) => (item.graphs ? listNestedOperators(item.graphs.body) : [item.op]));
  const collectGroups = (scope) =>
    scope.nodes.flatMap((item) =>
      item.domain === 'passbook'
        ? [
            listNestedOperators(item.graphs.body)
              .filter((op) => !['Data', 'Load', 'Store', 'Output'].includes(op))
              .sort()
              .join(' '),
          ]
        : Object.values(item.graphs ?? {}).flatMap(collectGroups),
    );
  return collectGroups(JSON.parse(await server.exportGraph(name, 'json'))).sort();
}

// Checks the outputs after each of the two passes, and the groups after the second.
async function assertFusedGroups(source, groups, { sizes = [{}], params } = {}) {
  const name = await server.submitGraph(source);
  const feeds = sizes.flatMap((choice) => [1, 2, 3].map((seed) => createFeed(source, choice, seed)));
  const reports = [];
  for (const step of [makePass('fuse', params), 'unfold']) {
    reports.push((await server.runPasses(name, step)).passes[0]);
    await assertSameBehaviour(server, name, feeds);
  }
  const text = String(await server.exportGraph(name, 'text'));
  assert.deepEqual(await listFusedGroups(name), groups, text);
  assert.doesNotMatch(text, /FusedGraph/);
  return { name, text, feeds, reasons: reports.map(formatRemarks).join(''), stats: reports[0].stats };
}

test('each operator becomes a kernel, and a broadcast is an extent of 1 with a stride of 0', async () => {
  const operators = 'Add FusedGraph Kernel Kernel Load Load Load Output Output Relu Store Store';
  const { name, report } = await assertRewrite(server, 'fuse', makeBiasReluGraph(), operators);
  assert.deepEqual([report.stats.fused_graphs, report.stats.kernels], [1, 2]);
  const accessPatterns = await server.querySql(
    `SELECT t.info ->> '$.attrs.axes', t.info ->> '$.attrs.extents', t.info ->> '$.attrs.strides' FROM tensors t
     JOIN nodes n ON n.graph = t.graph AND n.id = t.node WHERE n.graph = ? AND op = 'Load' ORDER BY id LIMIT 2`,
    name,
  );
  assert.deepEqual(accessPatterns, [
    ['["z0","z1"]', '["n","4"]', '[4,1]'],
    ['["z0","z1"]', '[1,4]', '[0,1]'],
  ]);
  const { before, after } = await server.runPasses(await server.submitGraph(makeBiasReluGraph()), 'fuse', 'unfold');
  assert.deepEqual([after.flops, after.operators], [before.flops, before.operators]);
});

test('an operator without a fusible neighbour is unchanged', async () => {
  const nodes = [
    makeNode('a', 'Relu', ['x']),
    makeNode('b', 'Softmax', ['a']),
    makeNode('c', 'Neg', ['b']),
    makeNode('d', 'Abs', ['x']),
  ];
  const { reasons } = await assertFusedGroups(makeGraph([x], nodes, ['c', 'd']), []);
  assert.equal(reasons, '');
});

test('no group creates a cycle, through data edges, control edges or captures', async () => {
  const [head, tail] = [
    [makeNode('a', 'Neg', ['x']), makeNode('b', 'Relu', ['a'])],
    [makeNode('d', 'Add', ['b', 'c']), makeNode('e', 'Abs', ['d'])],
  ];
  const makeBranch = () => makeGraph([], [makeNode('inner', 'Softmax', ['b'])], ['inner']);
  for (const intermediateNode of [
    makeNode('c', 'Softmax', ['b']),
    makeNode('c', 'Softmax', ['x'], {}, { after: ['b'] }),
    makeIfNode('c', 'flag', makeBranch(), makeBranch()),
  ])
    await assertFusedGroups(
      makeGraph([x, makeTensor('flag', [], 'bool')], [...head, intermediateNode, ...tail], ['e']),
      ['Abs Add', 'Neg Relu'],
    );
  const crossDependentNodes = [
    ...head,
    makeNode('c', 'Tanh', ['x']),
    makeNode('d', 'Abs', ['c'], {}, { after: ['a'] }),
  ];
  crossDependentNodes[1] = { ...crossDependentNodes[1], after: ['c'] };
  await assertFusedGroups(makeGraph([x], crossDependentNodes, ['b', 'd']), ['Abs Neg Relu Tanh']);
  const cut = await assertFusedGroups(
    makeGraph([x], [head[0], makeNode('c', 'Softmax', ['a']), makeNode('d', 'Add', ['a', 'c'])], ['d']),
    [],
  );
  assert.match(cut.reasons, /^a: the node is not fused: an unfused operator must run between it and each/);
});

test('equal sizes cause no ambiguity, and an intermediate tensor can remain an output', async () => {
  const nodes = [makeNode('row', 'Neg', ['r']), makeNode('y', 'Add', ['x', 'row'])];
  const { text } = await assertFusedGroups(
    makeGraph([makeTensor('x', ['n', 'n']), makeTensor('r', ['n'])], nodes, ['y', 'row']),
    ['Add Neg'],
  );
  assert.match(text, /row: float32\[z0<1, z1<n\.3\] at z1 = Neg/);
});

test('sizes that share a symbol keep it only with assume_equal_symbols', async () => {
  const source = makeGraph(
    [x, makeTensor('z', ['n', 4])],
    [makeNode('sum', 'Add', ['x', 'z']), makeNode('y', 'Relu', ['sum'])],
    ['y'],
  );
  const { name, text } = await assertFusedGroups(source, ['Add Relu']);
  assert.match(text, /body for z0<broadcast\(n\.1,n\.2\), z1<4/);
  const feeds = [
    [1, 3],
    [3, 1],
    [1, 0],
  ].map(([xRows, zRows]) => createFeed({ inputs: [makeTensor('x', [xRows, 4]), makeTensor('z', [zRows, 4])] }));
  await assertSameBehaviour(server, name, feeds);
  const assumed = await assertFusedGroups(source, ['Add Relu'], { params: { assume_equal_symbols: true } });
  assert.match(assumed.text, /body for z0<n, z1<4/);
});

test('a Concat is not fused if its other sizes depend on which input is empty', async () => {
  const createSource = (cacheRows) =>
    makeGraph(
      [makeTensor('cache', [cacheRows, 'past']), makeTensor('x', [2, 'length'])],
      [makeNode('all', 'Concat', ['cache', 'x'], { axis: 1 }), makeNode('y', 'Relu', ['all'])],
      ['y'],
    );
  const { reasons } = await assertFusedGroups(createSource('rows'), [], { sizes: [{ rows: 1, past: 0 }] });
  assert.match(reasons, /all: the Concat's size on axis 0 depends on which inputs are empty at run time/);
  await assertFusedGroups(createSource(2), ['Concat Relu'], { sizes: [{ past: 0 }, { length: 0 }] });
});

test('sizes that may or may not broadcast, unnamed ones and derived ones get symbols', async () => {
  const inputs = [makeTensor('x', ['d0', null]), makeTensor('z', ['batch size', 1])];
  const nodes = [makeNode('sum', 'Add', ['x', 'z']), makeNode('y', 'Relu', ['sum'])];
  const sizes = [
    { d0: 1, 'batch size': 3 },
    { d0: 3, 'batch size': 1 },
    { d0: 2, 'batch size': 2, 'x.1': 0 },
  ];
  const { text } = await assertFusedGroups(makeGraph(inputs, nodes, ['y']), ['Add Relu'], { sizes });
  assert.match(text, /body for z0<broadcast\(d0,d2\), z1<d1:/);
});

test('a shared operand does not map different sizes to one axis', async () => {
  const nodes = [
    makeNode('a', 'Neg', ['x']),
    makeNode('b', 'Add', ['a', 'p']),
    makeNode('c', 'Mul', ['a', 'q']),
    makeNode('d', 'Abs', ['c']),
  ];
  const inputs = [makeTensor('x', [1, 4]), makeTensor('p', [2, 4]), makeTensor('q', [3, 4])];
  const { reasons } = await assertFusedGroups(makeGraph(inputs, nodes, ['b', 'd']), ['Abs Mul', 'Add Neg']);
  assert.match(reasons, /not provably equal/);
});

for (const opset of [9, 13, 21]) {
  test(`Expand, Where, Cast, Clip, PRelu and scalars are fused at opset ${opset}`, async () => {
    const bounds = opset < 11 ? [[], { max: 0.5 }] : [['', 'half'], {}];
    const nodes = [
      makeScalar('half', 0.5),
      makeWeights('slope', [4]),
      makeNode('shape', 'Shape', ['like']),
      makeNode('limit', 'Neg', ['half']),
      makeNode('wide', 'Expand', ['r', 'shape']),
      makeNode('mask', 'Greater', ['wide', 'half']),
      makeNode('ones', 'Cast', ['mask'], { to: 1 }),
      makeNode('leaky', 'PRelu', ['wide', 'slope']),
      makeNode('clipped', 'Clip', ['leaky', ...bounds[0]], bounds[1]),
      makeNode('y', 'Where', ['mask', 'ones', 'clipped']),
    ];
    const source = makeGraph([makeTensor('r', ['m', 4]), makeTensor('like', ['k', 'n', 1])], nodes, ['y', 'limit'], {
      opset,
    });
    const { name } = await assertFusedGroups(source, ['Broadcast Cast Clip Greater PRelu Where'], {
      sizes: [{ m: 1 }, { n: 1, k: 2 }, {}],
    });
    await server.runPasses(name, 'infer-shapes');
    assert.deepEqual(
      await server.querySql("SELECT shape FROM tensors WHERE graph = ? AND name = 'y' AND shape NOT NULL", name),
      [['["k","broadcast(m,n)",4]']],
    );
  });
}

test('the report explains why adjacent nodes were not fused', async () => {
  const sizes = [
    makeNode('shape', 'Shape', ['x']),
    makeInt64Vector('two', [2]),
    makeNode('a', 'Mul', ['shape', 'two']),
    makeNode('b', 'Concat', ['a', 'two'], { axis: 0 }),
  ];
  assert.match((await assertFusedGroups(makeGraph([x], sizes, ['b']), [])).reasons, /^a: the node computes a shape/);
  assert.match(
    (await assertFusedGroups(makeBiasReluGraph(), [], { params: { keep: ['sum'] } })).reasons,
    /^sum: the node is not fused: parameter "keep"/,
  );
  const getFusionRemarks = async (source) =>
    formatRemarks((await server.runPasses(await server.submitGraph(source), 'fuse')).passes[0]);
  assert.match(
    await getFusionRemarks(makeBiasReluGraph({ name: 'x', dtype: 'float32' })),
    /^sum: the dtype or rank of an input or output of the node is unknown/,
  );
  assert.match(
    await getFusionRemarks(makeBiasReluGraph(makeTensor('x', [3]))),
    /^sum: the extents 3 and 4 are incompatible/,
  );
  const expand = [makeNode('a', 'Expand', ['x', 's']), makeNode('b', 'Neg', ['a'])];
  assert.match(
    await getFusionRemarks(makeGraph([x, makeTensor('s', [2], 'int64')], expand, ['b'])),
    /^a: the target shape of the Expand is unknown/,
  );
});

test('the bodies of branches and loops are fused, and a function is specialised for each call', async () => {
  const makeNodePair = (from, to) => [makeNode(`${to}.1`, 'Tanh', [from]), makeNode(to, 'Add', [`${to}.1`, from])];
  const loopBody = makeGraph(
    [makeTensor('i', [], 'int64'), makeTensor('go', [], 'bool'), makeTensor('carried', ['n', 4])],
    [makeNode('again', 'Identity', ['go']), ...makeNodePair('carried', 'next')],
    ['again', 'next'],
  );
  const makeCallNode = (name, op, input) => makeNode(name, op, [input], {}, { domain: 'local' });
  const nodes = [
    makeScalar('turns', 2, 'int64'),
    makeNode('looped', 'Loop', ['turns', '', 'x'], {}, { graphs: { body: loopBody } }),
    makeIfNode(
      'chosen',
      'flag',
      makeGraph([], makeNodePair('x', 't'), ['t']),
      makeGraph([], [makeCallNode('e', 'Pair', 'x')], ['e']),
    ),
    makeCallNode('other', 'Pair', 'v'),
    makeCallNode('single', 'Single', 'v'),
  ];
  const functions = [
    makeGraph(['p'], makeNodePair('p', 'q'), ['q'], { name: 'Pair', domain: 'local' }),
    makeGraph(['p'], [makeNode('q', 'Softmax', ['p'])], ['q'], { name: 'Single', domain: 'local' }),
  ];
  const source = makeGraph(
    [x, makeTensor('v', [5]), makeTensor('flag', [], 'bool')],
    nodes,
    ['looped', 'chosen', 'other', 'single'],
    { functions },
  );
  const { stats, text } = await assertFusedGroups(source, Array(4).fill('Add Tanh'));
  assert.equal(stats.calls_inlined, 2);
  assert.deepEqual(text.match(/^function \S+/gm), ['function local.Single']);
});

test('an exported fused model can be submitted and fused again', async () => {
  const { name, feeds } = await assertFusedGroups(makeBiasReluGraph(), ['Add Relu']);
  const functions = String(await server.exportGraph(name, 'onnx', 2)).match(/\n.(Kernel|FusedGraph)_\d/gs);
  assert.match(functions.at(-1), /FusedGraph/, 'a function must precede its callers');
  const resubmitted = await server.submitGraph(await server.exportGraph(name));
  await server.runPasses(resubmitted, 'fuse', 'unfold');
  assert.deepEqual(await listFusedGroups(resubmitted), ['Add Relu']);
  await assertSameBehaviour(server, resubmitted, feeds);
});

test('shape inference, clean-up passes and parts support kernels and do not modify them', async () => {
  const feeds = [createFeed({ inputs: [makeTensor('x', [2, 3, 16])] })];
  const name = await server.submitGraph(makeTransformer(1, 16));
  await server.runPasses(name, 'simplify', 'infer-shapes');
  const queryShapes = () =>
    server.querySql(
      'SELECT t.name, t.shape FROM tensors t JOIN nodes n ON n.graph = t.graph AND n.id = t.node WHERE n.graph = ? AND n.scope = 1',
      name,
    );
  const known = new Map(await queryShapes());
  for (const step of ['fuse', 'unfold']) {
    const { passes } = await server.runPasses(
      name,
      step,
      'infer-shapes',
      'simplify',
      'cse',
      'dce',
      'inline',
      'eliminate-identity',
    );
    assert.deepEqual(
      passes.slice(2).filter(({ changed }) => changed),
      [],
    );
    for (const [tensorName, shape] of await queryShapes()) assert.equal(shape, known.get(tensorName));
  }
  await server.runPasses(name, makePass('partition', { unsupported: ['Relu'] }));
  assert.deepEqual(
    await server
      .querySql('SELECT DISTINCT op FROM nodes WHERE graph = ? AND scope = 1 ORDER BY 1', name)
      .then((rows) => rows.flat()),
    ['Const', 'Data', 'Kernel', 'NetOutput', 'PartitionedCall'],
  );
  await assertSameBehaviour(server, name, feeds);
  await assertPartsOutputs(server, name, feeds[0]);
});

test('set-shape may pin the symbols of a kernel, but not change the sizes that fusion assumed', async () => {
  const { name } = await assertFusedGroups(makeBiasReluGraph(), ['Add Relu']);
  const path = `/v1/graphs/${name}/passes`;
  for (const shape of [
    ['n', 1],
    ['n', 'm'],
    ['n', null],
  ])
    await server.assertError(422, /set shapes before fusing: node "fused_\d+"/, 'POST', path, {
      passes: [makePass('set-shape', { inputs: { x: shape } })],
    });
  await server.runPasses(name, makePass('set-shape', { symbols: { n: 3 } }));
  assert.match(String(await server.exportGraph(name, 'text')), /y: float32\[3,4\] = passbook.Kernel/);
  await assertSameBehaviour(server, name, [createFeed(makeBiasReluGraph())]);
});

test('inline undoes both passes on request, and extract can split a kernel', async () => {
  const feed = createFeed(makeBiasReluGraph());
  for (const passes of [['fuse'], ['fuse', 'unfold']]) {
    const name = await server.submitGraph(makeBiasReluGraph());
    await server.runPasses(name, ...passes, makePass('inline', { nodes: ['fused_*'] }));
    assert.equal(await server.listOperators(name), 'Add Relu');
    await assertSameBehaviour(server, name, [feed]);
    const [unfused, fused] = [
      await server.submitGraph(makeBiasReluGraph()),
      await server.submitGraph(makeBiasReluGraph()),
    ];
    await server.runPasses(unfused, makePass('extract', { outputs: ['sum'] }));
    await server.runPasses(fused, ...passes, makePass('extract', { outputs: ['sum'] }));
    assert.equal(await server.listOperators(fused), 'Add');
    assertSameOutputs(
      (await runModel(await server.exportGraph(fused), feed))[0],
      (await runModel(await server.exportGraph(unfused), feed))[0],
    );
  }
});
