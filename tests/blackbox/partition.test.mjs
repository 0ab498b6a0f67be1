import assert from 'node:assert/strict';
import { test } from 'node:test';
import { makeGraph, makeIfNode, makeNode, makeTensor, makeWeights } from '../support/graphs.mjs';
import { decodeModel, makeOnnxModel, makeValueInfo } from '../support/onnx.mjs';
import { assertPartsOutputs } from '../support/parts.mjs';
import { assertSameBehaviour, createFeed } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const [x, flag] = [makeTensor('x', [4]), makeTensor('flag', [], 'bool')];
const makePartitionPass = (params) => ({ name: 'partition', params });
const makeSubgraph = (...nodes) => makeGraph([], nodes, [nodes.at(-1).name]);
const makeChain = (...ops) =>
  makeGraph(
    [x],
    ops.map((op, i) => makeNode(`n${i + 1}`, op, [i ? `n${i}` : 'x'])),
    [`n${ops.length}`],
  );
const six = makeChain(...Array(6).fill('Neg'));

// Returns each partition's compute nodes, as in "n1 n2 | n3".
async function queryPartitionLayout(name) {
  const rows = await server.querySql(
    `SELECT n.scope, n.name FROM nodes n JOIN scopes s ON s.graph = n.graph AND s.id = n.scope JOIN nodes c ON c.graph = n.graph AND c.id = s.owner
     WHERE n.graph = ? AND c.op = 'PartitionedCall' AND n.op NOT IN ('Data', 'Const', 'NetOutput') ORDER BY n.name`,
    name,
  );
  const groups = new Map();
  for (const [scope, member] of rows) groups.set(scope, [...(groups.get(scope) ?? []), member]);
  return [...groups.values()].map((members) => members.join(' ')).join(' | ');
}

async function assertPartitions(source, params, expected, { runs = true } = {}) {
  const name = await server.submitGraph(source);
  const [report] = (await server.runPasses(name, makePartitionPass(params))).passes;
  assert.equal(await queryPartitionLayout(name), expected);
  assert.equal(report.stats.partitions, expected ? expected.split('|').length : 0);
  if (runs)
    await assertSameBehaviour(
      server,
      name,
      [1, 2, 3].map((seed) => createFeed(source, {}, seed)),
    );
  if (runs) await assertPartsOutputs(server, name, createFeed(source));
  assert.equal(
    (await server.runPasses(name, makePartitionPass(params))).passes[0].changed,
    false,
    'a second run of partition changed the graph',
  );
  return { ...report, name };
}

test('a chain of six gives 3+3 by limit, and {2,3} and {6} by support', async () => {
  assert.equal((await assertPartitions(six, { limits: { nodes: 3 } }, 'n1 n2 n3 | n4 n5 n6')).stats.cut_bytes, 16);
  await assertPartitions(six, { unsupported_nodes: ['n1', 'n[45]'] }, 'n2 n3 | n6');
  await assertPartitions(six, { unsupported_nodes: ['n1', 'n4', 'n5'], min_nodes: 2 }, 'n2 n3');
  await assertPartitions(makeChain('Erf', 'Erf'), { unsupported: ['Erf'] }, '');
});

test('a selection by SQL sees only its own graph, and the audit record keeps the request and the ids', async () => {
  await server.submitGraph(makeChain('Abs', 'Abs', 'Abs'));
  const selection = { sql: "SELECT id FROM nodes WHERE op = 'Abs'" };
  const { name } = await assertPartitions(makeChain('Neg', 'Abs', 'Neg'), { unsupported_nodes: selection }, 'n1 | n3');
  const [[params, request]] = await server.querySql(
    'SELECT h.params, r.request FROM history h JOIN runs r ON r.id = h.run WHERE h.graph = ? AND h.version = 2',
    name,
  );
  assert.deepEqual(
    [JSON.parse(params).unsupported_nodes, JSON.parse(request).passes[0].params.unsupported_nodes],
    [[3], selection],
  );
});

test('support entries filter by dtype, rank, attribute and static shape', async () => {
  const source = makeGraph(
    [x, makeTensor('free', ['n', 2])],
    [
      makeNode('a', 'Elu', ['x'], { alpha: 2 }),
      makeNode('b', 'Elu', ['x'], { alpha: 3 }),
      makeNode('c', 'Elu', ['free'], { alpha: 2 }),
      makeNode('d', 'Elu', ['x']),
    ],
    ['a', 'b', 'c', 'd'],
  );
  await assertPartitions(source, { supported: [{ op: 'Elu', attrs: { alpha: 2 } }] }, 'a c');
  await assertPartitions(source, { supported: [{ op: 'Elu', static: true, dtype: 'float32' }] }, 'a b d');
  await assertPartitions(
    source,
    {
      unsupported: [
        { op: 'Elu', rank: [1] },
        { op: 'Elu', dtype: ['float16'] },
      ],
    },
    'c',
  );
});

test('a node that fits several partitions is assigned to minimise the transferred bytes', async () => {
  const makeSideChain = (shape) => [
    makeWeights('w', shape),
    makeNode('wide', 'Mul', ['x', 'w']),
    makeNode('side', 'Neg', ['wide']),
  ];
  const main = [makeNode('a', 'Neg', ['x']), makeNode('u', 'Erf', ['a']), makeNode('y', 'Add', ['u', 'side'])];
  await assertPartitions(
    makeGraph([x], [...makeSideChain([50, 4]), ...main], ['y']),
    { unsupported: ['Erf'] },
    'a | side wide y',
  );
  const narrowing = [
    makeWeights('w', [50, 4]),
    makeNode('a', 'Mul', ['x', 'w']),
    makeNode('side', 'ReduceSum', ['a']),
    makeNode('m', 'ReduceMax', ['a']),
    makeNode('u', 'Erf', ['m']),
    main[2],
  ];
  await assertPartitions(makeGraph([x], narrowing, ['y']), { unsupported: ['Erf'] }, 'a m side | y');
});

test('among solutions with equal partition counts, the one with the smallest cut is chosen', async () => {
  const nodes = [
    makeWeights('w', [50, 4]),
    makeNode('a', 'Neg', ['x']),
    makeNode('b', 'Mul', ['a', 'w']),
    makeNode('c', 'Neg', ['b']),
    makeNode('d', 'Neg', ['c']),
  ];
  await assertPartitions(makeGraph([x], nodes, ['d']), { limits: { nodes: 3 } }, 'a | b c d');
});

test('each limit is enforced independently, sums do not overflow, and a node over a limit is reported', async () => {
  const makeGraphWithCosts = (...costs) => ({
    ...six,
    nodes: six.nodes.map((item, i) => ({ ...item, marks: { time: costs[i][0], memory: costs[i][1] } })),
  });
  const big = 3e9;
  const { notes } = await assertPartitions(
    makeGraphWithCosts([1, 100], [1, 1], [1, 1], [big, 1], [big, 1], [1, 1]),
    { limits: { 'attr:time': 4e9, 'attr:memory': 5 } },
    'n2 n3 n4 | n5 n6',
  );
  assert.match(
    `${notes[0].name} ${notes[0].reason}`,
    /n1 the node alone has 100 of attr:memory, which exceeds the limit of 5/,
  );
  await assertPartitions(six, { limits: { flops: 8 } }, 'n1 n2 | n3 n4 | n5 n6');
  await assertPartitions(six, { limits: { activation_bytes: 48 } }, 'n1 n2 n3 | n4 n5 n6');
});

test('constants move with their consumers, count once per partition, and are merged again by inline', async () => {
  const nodes = [
    makeWeights('v', [4]),
    makeWeights('w', [4]),
    ...['v', 'v', 'w', 'v'].map((w, i) => makeNode(`n${i + 1}`, 'Mul', [i ? `n${i}` : 'x', w])),
  ];
  const { name } = await assertPartitions(
    makeGraph([x], nodes, ['n4']),
    { limits: { weight_bytes: 16 } },
    'n1 n2 | n3 | n4',
  );
  assert.deepEqual(
    await server.querySql("SELECT count(*) FROM nodes WHERE graph = ? AND op = 'Const' AND scope = 1", name),
    [[0]],
  );
  await server.runPasses(name, 'inline');
  assert.deepEqual(await server.exportGraph(name, 'json'), await server.exportGraph(name, 'json', 1));
});

test('control flow that contains an unsupported node is excluded, at any depth, and its bodies are partitioned', async () => {
  let inner = makeSubgraph(makeNode('deep', 'Neg', ['x']), makeNode('u', 'Erf', ['deep']));
  for (let depth = 0; depth < 12; depth++)
    inner = makeSubgraph(makeIfNode(`if${depth}`, 'flag', inner, makeSubgraph(makeNode(`e${depth}`, 'Abs', ['x']))));
  const name = await server.submitGraph(makeGraph([x, flag], inner.nodes, inner.outputs));
  assert.equal(
    (await server.runPasses(name, makePartitionPass({ unsupported: ['Erf'] }))).passes[0].stats.partitions,
    13,
  );
  await assertSameBehaviour(
    server,
    name,
    [1, 2, 3, 4].map((seed) => createFeed({ inputs: [x, flag] }, {}, seed)),
  );
  const supportedBranches = makeGraph(
    [x, flag],
    [makeIfNode('y', 'flag', makeSubgraph(makeNode('t', 'Neg', ['x'])), makeSubgraph(makeNode('e', 'Abs', ['x'])))],
    ['y'],
  );
  await assertPartitions(supportedBranches, { limits: { nodes: 2 } }, 'y');
  await assertPartitions(supportedBranches, { limits: { nodes: 1 } }, 'e | t');
});

test('an empty branch, an unsupported source and labels are excluded', async () => {
  const labelled = makeGraph(
    [],
    [
      makeNode('start', 'LabelSet', [], {}, { outputs: [] }),
      makeNode('t', 'Neg', ['r'], {}, { after: ['start'] }),
      makeNode('u', 'Erf', ['t']),
    ],
    ['u'],
  );
  const nodes = [
    makeNode('r', 'RandomUniform', [], { shape: [4] }),
    makeIfNode('y', 'flag', labelled, makeGraph([], [], ['x'])),
  ];
  await assertPartitions(makeGraph([x, flag], nodes, ['y']), { unsupported: ['Erf', 'RandomUniform'] }, 't', {
    runs: false,
  });
});

test('`scope` splits one call in place, and does not modify a call that meets the limits', async () => {
  const { name } = await assertPartitions(six, { limits: { nodes: 3 } }, 'n1 n2 n3 | n4 n5 n6');
  await server.runPasses(name, makePartitionPass({ scope: 'partition_*', unsupported_nodes: ['n2'] }));
  assert.equal(await queryPartitionLayout(name), 'n1 | n3 | n4 n5 n6');
  assert.deepEqual(
    await server.querySql("SELECT name, scope, marks FROM nodes WHERE graph = ? AND name = 'n2'", name),
    [['n2', 1, null]],
  );
  assert.deepEqual(
    await server.querySql("SELECT DISTINCT scope FROM nodes WHERE graph = ? AND op = 'PartitionedCall'", name),
    [[1]],
  );
  await assertSameBehaviour(server, name, [createFeed(six)]);
});

const makeFunction = (name, ...nodes) => makeGraph(['a'], nodes, [nodes.at(-1).name], { name, domain: 'local' });
const makeCallNode = (name, op, input, overrides) => makeNode(name, op, [input], {}, { domain: 'local', ...overrides });
const functions = [
  makeFunction('Good', makeNode('g', 'Neg', ['a'])),
  makeFunction('Mixed', makeCallNode('p', 'Good', 'a'), makeNode('u', 'Erf', ['p']), makeNode('q', 'Abs', ['u'])),
];

test('a function that contains an unsupported node is inlined, and any other stays one call', async () => {
  await assertPartitions(
    makeGraph([x], [makeCallNode('f', 'Good', 'x'), makeCallNode('m', 'Mixed', 'f')], ['m'], { functions }),
    { unsupported: ['Erf'] },
    'f m/p | m/q',
  );
});

test('an IR 3 model is raised to IR 8 for its functions, and its weights do not become inputs', async () => {
  const initializer = [{ name: 'w', dataType: 1, dims: [4], floatData: [1, 2, 3, 4] }];
  const nodes = [
    { opType: 'Erf', input: ['w'], output: ['e'] },
    { opType: 'Add', input: ['x', 'e'], output: ['y'] },
  ];
  const old = makeOnnxModel(
    {
      node: nodes,
      initializer,
      input: ['x', 'w'].map((key) => makeValueInfo(key, 1, [4])),
      output: [makeValueInfo('y', 1, [4])],
    },
    { irVersion: 3, opsetImport: [{ version: 9 }] },
  );
  const name = await server.submitGraph(old);
  await server.runPasses(name, makePartitionPass({ unsupported: ['Erf'] }));
  const exported = decodeModel(await server.exportGraph(name));
  assert.deepEqual([exported.irVersion, exported.graph.input.length], ['8', 1]);
  await assertSameBehaviour(server, name, [createFeed(six)]);
});

test('inline takes a selection, and deletes the functions that are no longer called', async () => {
  const name = await server.submitGraph(
    makeGraph([x], [makeCallNode('f', 'Good', 'x'), makeCallNode('m', 'Mixed', 'f')], ['m'], { functions }),
  );
  await server.runPasses(name, { name: 'inline', params: { nodes: ['m'] } });
  assert.deepEqual(
    decodeModel(await server.exportGraph(name)).functions.map((item) => item.name),
    ['Good'],
  );
  await server.runPasses(name, 'inline');
  assert.equal(await server.listOperators(name), 'Abs Erf Neg Neg');
  await assertSameBehaviour(server, name, [createFeed(six)]);
});

test('control edges of a call connect to its roots and sinks, through a NoOp where that saves edges', async () => {
  const makeThreeNodes = (prefix, overrides) =>
    [1, 2, 3].map((i) => makeNode(`${prefix}${i}`, 'Neg', [prefix === 'r' ? 'a' : 'x'], {}, overrides));
  const source = makeGraph(
    [x],
    [
      ...makeThreeNodes('b'),
      makeCallNode('c', 'F', 'x', { after: ['b1', 'b2', 'b3'] }),
      makeNode('z', 'Abs', ['x'], {}, { after: ['c'] }),
    ],
    ['c', 'z'],
    { functions: [makeFunction('F', ...makeThreeNodes('r'), makeNode('s', 'Sum', ['r1', 'r2', 'r3']))] },
  );
  const name = await server.submitGraph(source);
  await server.runPasses(name, 'inline');
  const edges = await server.querySql(
    `SELECT iif(a.op = 'NoOp', '*', a.name) || '>' || iif(b.op = 'NoOp', '*', b.name) FROM edges e JOIN nodes a ON a.graph = e.graph AND a.id = e.src
    JOIN nodes b ON b.graph = e.graph AND b.id = e.dst WHERE e.graph = ? AND kind = 'control' ORDER BY 1`,
    name,
  );
  assert.equal(edges.flat().join(' '), '*>c/r1 *>c/r2 *>c/r3 b1>* b2>* b3>* c/s>z');
  await assertSameBehaviour(server, name, [createFeed(six)]);
});

test('invalid requests name their cause and change nothing', async () => {
  const assertPartitionError = async (source, status, detail, pass) =>
    server.assertError(status, detail, 'POST', `/v1/graphs/${await server.submitGraph(source)}/passes`, {
      passes: [pass],
    });
  await assertPartitionError(
    six,
    400,
    /unknown limit "flop"; did you mean "flops"/,
    makePartitionPass({ limits: { flop: 1 } }),
  );
  for (const nodes of [0, -1, '3'])
    await assertPartitionError(
      six,
      400,
      /"nodes" must be a number above zero/,
      makePartitionPass({ limits: { nodes } }),
    );
  await assertPartitionError(six, 422, /no node has the attribute/, makePartitionPass({ limits: { 'attr:cost': 1 } }));
  await assertPartitionError(six, 400, /unknown node "n7"/, makePartitionPass({ unsupported_nodes: ['n7'] }));
  await assertPartitionError(six, 400, /no node matches "conv\*"/, makePartitionPass({ unsupported_nodes: ['conv*'] }));
  await assertPartitionError(
    six,
    400,
    /unsupported\[0\].*did you mean "float16"/,
    makePartitionPass({ unsupported: [{ op: 'Neg', dtype: 'flot16' }] }),
  );
  await assertPartitionError(six, 422, /not a PartitionedCall/, makePartitionPass({ scope: 'n1' }));
  await assertPartitionError(six, 422, /selects no call/, { name: 'inline', params: { nodes: 'n1' } });
  const recursive = makeGraph([x], [makeCallNode('y', 'A', 'x')], ['y'], {
    functions: [makeFunction('A', makeCallNode('b', 'B', 'a')), makeFunction('B', makeCallNode('b', 'A', 'a'))],
  });
  for (const pass of ['inline', 'partition']) await assertPartitionError(recursive, 422, /node "y".*recursive/, pass);
});
