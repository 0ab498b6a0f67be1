// Control frames, their routing tables, `ordered`, and the trace.
import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { join as joinPath } from 'node:path';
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
import {
  assertPassError,
  findKernel,
  findKernels,
  isReachable,
  makeDiamondGraph,
  makeEditPass,
  makeInt64Tensor,
  Planner,
} from '../support/plans.mjs';
import { ort } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const planner = new Planner(server);
const [x, flag, k] = [makeTensor('x', [2]), makeTensor('flag', [], 'bool'), makeTensor('k', [], 'int64')];
const makeSingleNodeGraph = (name, op, input = 'x') => makeGraph([], [makeNode(name, op, [input])], [name]);
const makeFloatTensor = (values, dims = [values.length]) => new ort.Tensor('float32', values, dims);
const makeFeed = (chosen, iterationCount) => ({
  x: makeFloatTensor([1, -2]),
  flag: new ort.Tensor('bool', [chosen], []),
  k: makeInt64Tensor(iterationCount),
});
const branchFeeds = [makeFeed(1, 2), makeFeed(0, 0)];
const findFrameKernel = (plan, name, kernel, branch) =>
  plan.kernels.find((entry) => entry.node === name && entry.kernel === kernel && entry.branch === branch);

function makeCountedLoop(name, input, nodes, result) {
  const inputs = [makeTensor(`${name}.i`, [], 'int64'), makeTensor(`${name}.x`, [2])];
  const cond = makeGraph(inputs, [makeNode(`${name}.on`, 'Less', [`${name}.i`, 'k'])], [`${name}.on`]);
  const body = makeGraph(
    inputs,
    [...nodes, makeNode(`${name}.next`, 'Add', [`${name}.i`, 'one'])],
    [`${name}.next`, result],
  );
  return makeNode(name, 'While', ['zero', input], {}, { graphs: { cond, body }, outputs: [`${name}.turns`, name] });
}
const makeGraphWithCounters = (nodes, outputs) =>
  makeGraph([x, flag, k], [makeScalar('zero', 0, 'int64'), makeScalar('one', 1, 'int64'), ...nodes], outputs);
const makeDoublingLoop = (name, input) =>
  makeCountedLoop(name, input, [makeNode(`${name}.twice`, 'Add', [`${name}.x`, `${name}.x`])], `${name}.twice`);

// For graphs that ONNX cannot express.
async function assertResults(source, cases, options) {
  const planned = await planner.createPlan(source, options);
  await planner.runPlanOrders(
    planned.plan,
    cases.map(([value]) => value),
    cases.map(([, y]) => ({ y: makeFloatTensor(y) })),
    10,
  );
  return planned;
}

test('an If is routed through its frame, and its pivots and dones guard the bodies', async () => {
  const leaf = makeNode('leaf', 'Note', ['a'], { lowering: 'default' }, { domain: 'acme', outputs: [] });
  const thenBranch = makeGraph([], [makeNode('t', 'Neg', ['a']), leaf], ['t']);
  const nodes = [
    makeNode('a', 'Relu', ['x']),
    makeIfNode('if', 'flag', thenBranch, makeSingleNodeGraph('e', 'Exp', 'a')),
    makeNode('y', 'Abs', ['if']),
  ];
  const { plan } = await planner.createPlan(makeGraph([x, flag], nodes, ['y']), { streams: 1 });
  const [notify, join] = ['SwitchNotify', 'WaitAnyone'].map((kernel) => findKernel(plan, 'if', kernel));
  const [pivots, dones] = ['BranchPivot', 'BranchDone'].map((kernel) =>
    [0, 1].map((branch) => findFrameKernel(plan, 'if', kernel, branch)),
  );
  assert.ok(findKernel(plan, 'a').watchers.includes(notify.id) && join.watchers.includes(findKernel(plan, 'y').id));
  assert.deepEqual(
    notify.watchers,
    pivots.map(({ id }) => id),
  );
  assert.deepEqual([join.indegree, ...dones.map(({ watchers }) => watchers)], [1, [join.id], [join.id]]);
  for (const name of ['t', 'leaf'])
    assert.ok(
      isReachable(plan, pivots[0], findKernel(plan, name)) && findKernel(plan, name).watchers.includes(dones[0].id),
    );
  assert.ok(!isReachable(plan, pivots[0], findKernel(plan, 'e')));
  assert.ok(!plan.kernels.some(({ kernel }) => ['If', 'Data', 'Const', 'NetOutput'].includes(kernel)));
});

test('a pivot precedes its done when the body is empty', async () => {
  const note = makeNode('note', 'Note', ['x'], { lowering: 'default' }, { domain: 'acme', outputs: [] });
  const emptyCase = makeNode(
    'case',
    'Case',
    ['k'],
    {},
    { graphs: { branches: [makeGraph([], [], []), makeGraph([], [note], [])] }, outputs: [] },
  );
  const { plan } = await planner.createPlan(makeGraph([x, k], [emptyCase], ['x']));
  assert.deepEqual(findFrameKernel(plan, 'case', 'BranchPivot', 0).watchers, [
    findFrameKernel(plan, 'case', 'BranchDone', 0).id,
  ]);
});

test('Ifs nest and chain', async () => {
  const inner = makeGraph(
    [],
    [
      makeNode('not', 'Not', ['flag']),
      makeIfNode('inner', 'not', makeSingleNodeGraph('p', 'Neg'), makeSingleNodeGraph('q', 'Exp')),
    ],
    ['inner'],
  );
  const nodes = [
    makeIfNode('a', 'flag', inner, makeSingleNodeGraph('e', 'Abs')),
    makeIfNode('y', 'flag', makeSingleNodeGraph('t', 'Tanh', 'a'), makeSingleNodeGraph('u', 'Identity', 'a')),
  ];
  const { plan, launches } = await planner.assertPlanOutputs(makeGraph([x, flag], nodes, ['y']), {
    feeds: branchFeeds,
  });
  assert.ok(launches.every((order) => String(order) === 'not,q,t,e'));
  assert.ok(findKernel(plan, 'a', 'WaitAnyone').watchers.includes(findKernel(plan, 'y', 'SwitchNotify').id));
  assert.ok(findKernel(plan, 'inner', 'WaitAnyone').watchers.includes(findFrameKernel(plan, 'a', 'BranchDone', 0).id));
});

test('a Case index out of range takes the last branch, and a branch may take inputs', async () => {
  const makeBranchWithInput = (name, op) =>
    makeGraph([{ name: `${name}.in` }], [makeNode(name, op, [`${name}.in`])], [name]);
  const graphs = {
    branches: [makeBranchWithInput('a', 'Neg'), makeBranchWithInput('b', 'Relu'), makeBranchWithInput('c', 'Abs')],
  };
  const results = [
    [0, [-1, 2]],
    [1, [1, 0]],
    [2, [1, 2]],
    [3, [1, 2]],
    [-1, [1, 2]],
  ];
  await assertResults(
    makeGraph([x, k], [makeNode('y', 'Case', ['k', 'x'], {}, { graphs })], ['y']),
    results.map(([index, y]) => [makeFeed(0, index), y]),
  );
});

test("a While's back edge exists only among the watchers", async () => {
  const { name, plan } = await assertResults(makeGraphWithCounters([makeDoublingLoop('y', 'x')], ['y']), [
    [makeFeed(0, 3), [8, -16]],
    [makeFeed(0, 0), [1, -2]],
  ]);
  const [enter, join, notify, exit] = ['Enter', 'WaitAnyone', 'CondSwitchNotify', 'Exit'].map((kernel) =>
    findKernel(plan, 'y', kernel),
  );
  const [conditionPivot, bodyPivot] = findKernels(plan, 'BranchPivot');
  const [conditionDone, bodyDone] = findKernels(plan, 'BranchDone');
  assert.deepEqual([enter.watchers, bodyDone.watchers, join.indegree], [[join.id], [join.id], 1]);
  assert.deepEqual(
    [join.watchers, conditionDone.watchers, notify.watchers],
    [[conditionPivot.id], [notify.id], [bodyPivot.id, exit.id]],
  );
  const stored = await server.querySql(
    'SELECT count(*) FROM edges WHERE graph = ? AND src = ? AND dst = ?',
    name,
    bodyDone.id,
    join.id,
  );
  assert.deepEqual(stored, [[0]]);
});

test('Whiles nest and chain, also around an If, on several streams and ordered', async () => {
  const choice = makeIfNode(
    'choice',
    'flag',
    makeSingleNodeGraph('t', 'Neg', 'inner'),
    makeSingleNodeGraph('e', 'Identity', 'inner'),
  );
  const concurrentNode = { ...makeNode('beside', 'Relu', ['outer.x']), marks: { stream: 2 } };
  const outer = makeCountedLoop(
    'outer',
    'x',
    [concurrentNode, makeDoublingLoop('inner', 'outer.x'), choice, makeNode('sum', 'Add', ['choice', 'beside'])],
    'sum',
  );
  const cases = [
    [makeFeed(0, 2), [100, -128]],
    [makeFeed(1, 2), [48, -96]],
    [makeFeed(1, 1), [-2, 8]],
    [makeFeed(1, 0), [1, -2]],
  ];
  for (const ordered of [false, true])
    await assertResults(makeGraphWithCounters([outer, makeDoublingLoop('y', 'outer')], ['y']), cases, { ordered });
});

test('a Loop stops by its count or its condition, carries a growing tensor, and stacks no slice after zero iterations', async () => {
  const nodes = [
    makeNode('grown', 'Concat', ['state', 'x'], { axis: 0 }),
    makeScalar('last', 2, 'int64'),
    makeNode('on', 'Less', ['turn', 'last']),
    makeNode('at', 'Cast', ['turn'], { to: 1 }),
    makeNode('slice', 'Mul', ['x', 'at']),
  ];
  const inputs = [makeTensor('turn', [], 'int64'), makeTensor('go', [], 'bool'), makeTensor('state', [null])];
  const body = makeGraph(inputs, nodes, [
    makeTensor('on', [], 'bool'),
    makeTensor('grown', [null]),
    makeTensor('slice', [2]),
  ]);
  for (const limit of ['k', '']) {
    const loop = makeNode('loop', 'Loop', [limit, 'flag', 'x'], {}, { graphs: { body }, outputs: ['y', 'all'] });
    const { expected } = await planner.assertPlanOutputs(makeGraph([x, flag, k], [loop], ['y', 'all']), {
      feeds: [makeFeed(1, 2), makeFeed(1, 9), makeFeed(1, 0), makeFeed(0, 5)],
    });
    assert.deepEqual(
      expected.map(({ all }) => String(all.dims)),
      limit ? ['2,2', '3,2', '0,2', '0,2'] : ['3,2', '3,2', '3,2', '0,2'],
    );
  }
});

test('a Loop carries a sequence', async () => {
  const declareSequence = (name) => ({
    name,
    type: { kind: 'sequence', element: { kind: 'tensor', dtype: 'float32' } },
  });
  const nodes = [
    makeNode('at', 'Cast', ['turn'], { to: 1 }),
    makeNode('item', 'Add', ['x', 'at']),
    makeNode('more', 'SequenceInsert', ['items', 'item']),
  ];
  const inputs = [makeTensor('turn', [], 'int64'), makeTensor('go', [], 'bool'), declareSequence('items')];
  const body = makeGraph(
    inputs,
    [...nodes, makeNode('on', 'Identity', ['go'])],
    [makeTensor('on', [], 'bool'), declareSequence('more')],
  );
  const outer = [
    makeNode('none', 'SequenceEmpty', []),
    makeNode('all', 'Loop', ['k', '', 'none'], {}, { graphs: { body } }),
    makeNode('y', 'ConcatFromSequence', ['all'], { axis: 0 }),
  ];
  await planner.assertPlanOutputs(makeGraph([x, k], outer, ['y']), { feeds: [makeFeed(1, 3), makeFeed(1, 1)] });
});

test('a Scan follows its axes and directions', async () => {
  const nodes = [makeNode('next', 'Add', ['state', 'column']), makeNode('scaled', 'Mul', ['next', 'row'])];
  const body = makeGraph(
    ['state', 'column', 'row'].map((name) => makeTensor(name, [2])),
    nodes,
    [makeTensor('next', [2]), makeTensor('scaled', [2])],
  );
  const attrs = {
    num_scan_inputs: 2,
    scan_input_axes: [1, 0],
    scan_input_directions: [1, 0],
    scan_output_axes: [-1],
    scan_output_directions: [1],
  };
  const scan = makeNode('scan', 'Scan', ['x', 'columns', 'rows'], attrs, { graphs: { body }, outputs: ['y', 'all'] });
  await planner.assertPlanOutputs(
    makeGraph([x, makeTensor('columns', [2, 'n']), makeTensor('rows', ['n', 2])], [scan], ['y', 'all']),
  );
});

test('Init does not run kernels that would fail in a branch that is never taken', async () => {
  const failingBranch = makeGraph(
    [],
    [makeWeights('w', [2]), makeInt64Vector('far', [7, 7]), makeNode('t', 'Gather', ['w', 'far'])],
    ['t'],
  );
  await assertResults(
    makeGraph([x, flag], [makeIfNode('y', 'flag', failingBranch, makeSingleNodeGraph('e', 'Neg'))], ['y']),
    [[makeFeed(0, 0), [-1, 2]]],
  );
});

test("a body's static tensors are allocated in the arena, and branches share their bytes", async () => {
  const makeTwoNodeBranch = (name, op) =>
    makeGraph([], [makeNode(`${name}1`, op, ['x']), makeNode(name, op, [`${name}1`])], [name]);
  const source = makeGraph(
    [x, flag],
    [makeIfNode('y', 'flag', makeTwoNodeBranch('t', 'Exp'), makeTwoNodeBranch('e', 'Tanh'))],
    ['y'],
  );
  const { plan } = await planner.assertPlanOutputs(source, { feeds: branchFeeds });
  assert.deepEqual(
    plan.buffers.map(({ tensor: name, offset }) => `${name} ${offset}`),
    ['t1 0', 'e1 0'],
  );
});

test('the static tensors of a While or a Case are allocated in the arena too', async () => {
  const loop = makeCountedLoop('w', 'x', [makeNode('a', 'Exp', ['w.x']), makeNode('b', 'Tanh', ['a'])], 'b');
  const choice = makeNode(
    'c',
    'Case',
    ['k'],
    {},
    { graphs: { branches: [makeSingleNodeGraph('p', 'Neg', 'w'), makeSingleNodeGraph('q', 'Abs', 'w')] } },
  );
  const { plan } = await planner.createPlan(
    makeGraphWithCounters([loop, choice, makeNode('d', 'Relu', ['c']), makeNode('y', 'Neg', ['d'])], ['y']),
  );
  assert.deepEqual(plan.buffers.map(({ tensor: name }) => name).sort(), ['a', 'd', 'w.on']);
});

test('incomplete control flow is rejected', async () => {
  const { cond, body } = makeDoublingLoop('y', 'x').graphs;
  const makeWhileNode = (inputs, graphs, outputs = ['y.turns', 'y']) =>
    makeNode('y', 'While', inputs, {}, { graphs, outputs });
  for (const [detail, invalid] of [
    [/"y" \(While\): the graph attribute "cond" is missing/, makeWhileNode(['zero', 'x'], { body })],
    [/graph "cond" has 2 outputs, but needs 1/, makeWhileNode(['zero', 'x'], { cond: body, body })],
    [/the loop carries 1 tensors, but has 2 outputs/, makeWhileNode(['zero'], { cond, body })],
    [/graph "cond" receives only 1 inputs, and none for "y.x"/, makeWhileNode(['zero'], { cond, body }, ['y'])],
    [
      /graph "body" has 1 inputs, but needs 2/,
      makeWhileNode(['zero', 'x'], { cond, body: makeGraph([k], [], ['k', 'k']) }),
    ],
    [/input 1 is missing/, makeWhileNode(['zero', ''], { cond, body })],
    [
      /input 0, which selects the branch, is missing/,
      makeNode('y', 'Case', [], {}, { graphs: { branches: [makeSingleNodeGraph('a', 'Neg')] } }),
    ],
    [/"y" \(Loop\): the graph attribute "body" is missing/, makeNode('y', 'Loop', ['k', ''])],
  ])
    await assertPassError(server, await server.submitGraph(makeGraphWithCounters([invalid], ['y'])), detail, 'lower');
});

test('ordered allows exactly one launch order', async () => {
  const paths = ['Relu', 'Neg', 'Exp'].map((op) => makeNode(op, op, ['x']));
  const nodes = [
    paths[0],
    makeIfNode(
      'if',
      'flag',
      makeGraph(
        [],
        [makeNode('a', 'Abs', ['x']), makeNode('b', 'Tanh', ['x']), makeNode('c', 'Add', ['a', 'b'])],
        ['c'],
      ),
      makeSingleNodeGraph('e', 'Sin'),
    ),
    ...paths.slice(1),
  ];
  const source = makeGraph([x, flag], nodes, ['Relu', 'if', 'Neg', 'Exp']);
  const collectLaunchOrders = async (ordered) =>
    new Set(
      (await planner.assertPlanOutputs(source, { ordered, feeds: [makeFeed(1, 0)], orders: 20 })).launches.map(String),
    );
  assert.ok((await collectLaunchOrders(false)).size > 3);
  assert.deepEqual([...(await collectLaunchOrders(true))], ['Relu,a,b,c,Neg,Exp']);
});

test('ordered adds no edge between connected launches, and a copy is the first of its group', async () => {
  const line = makeGraph([x], [makeNode('a', 'Relu', ['x']), makeNode('y', 'Neg', ['a'])], ['y']);
  assert.equal((await planner.createPlan(line, { ordered: true })).reports.schedule.stats.ordering_edges, 0);
  const nodes = [
    makeNode('a', 'Relu', ['x']),
    makeNode('size', 'Size', ['x']),
    makeNode('b', 'Cast', ['size'], { to: 1 }),
  ];
  const { plan, reports } = await planner.assertPlanOutputs(makeGraph([makeTensor('x', ['n'])], nodes, ['a', 'b']), {
    ordered: true,
    streams: 1,
  });
  assert.ok(findKernel(plan, 'a').watchers.includes(findKernel(plan, 'b', 'CopyH2D').id));
  assert.equal(reports.schedule.stats.ordering_edges, 1);
});

// GraphEngine only logs an ordering edge that it cannot add.
test('ordered fails where the priorities contradict the edges', async () => {
  const { name } = await planner.createPlan(makeDiamondGraph());
  const priorityEdit = makeEditPass({ do: 'set_attr', select: 'top/Launch', marks: { priority: 99 } });
  await assertPassError(server, name, /priorities contradict the edges.*"top\/Launch"/, priorityEdit, {
    name: 'schedule',
    params: { ordered: true },
  });
});

test('the trace shows overlapping kernels, the critical path, the events and the memory usage', async () => {
  const { name, reports } = await planner.createPlan(makeDiamondGraph());
  const { traceEvents } = JSON.parse(await server.exportGraph(name, 'trace'));
  const filterEventsByPhase = (phase) => traceEvents.filter(({ ph }) => ph === phase);
  const slices = Object.fromEntries(filterEventsByPhase('X').map((slice) => [slice.name, slice]));
  assert.equal(slices.short.ts, slices.long1.ts);
  assert.notEqual(slices.short.tid, slices.long1.tid);
  assert.equal(
    filterEventsByPhase('X')
      .filter(({ cat }) => cat === 'critical')
      .map((slice) => slice.name)
      .join(' '),
    'top long1 long2 long3 sum y',
  );
  assert.equal(Math.round((slices.y.ts + slices.y.dur) * 1000), reports['assign-streams'].stats.critical_path_ns);
  assert.deepEqual(
    filterEventsByPhase('M').map(({ args }) => args.name),
    ['stream 0', 'stream 1'],
  );
  assert.deepEqual(
    filterEventsByPhase('s').map(({ id }) => id),
    filterEventsByPhase('f').map(({ id }) => id),
  );
  assert.equal(filterEventsByPhase('C').at(-1).args.bytes, 0);
});

test('the command line infers the format from the file name', async () => {
  const { name } = await planner.createPlan(makeDiamondGraph());
  for (const format of ['plan', 'trace']) {
    assert.equal(server.runCli('export', name, '-o', `out.${format}.json`).status, 0);
    assert.deepEqual(
      readFileSync(joinPath(server.directory, `out.${format}.json`)),
      await server.exportGraph(name, format),
    );
  }
  assert.match(server.runCli('export', name, '-o', 'out.onnx').stderr, /the last version that can be exported is 2/);
});

test('the trace uses the most expensive branch and one iteration of a loop', async () => {
  const longer = makeGraph([], [makeNode('e1', 'Exp', ['x']), makeNode('e2', 'Exp', ['e1'])], ['e2']);
  const { name } = await planner.createPlan(
    makeGraphWithCounters(
      [makeIfNode('if', 'flag', makeSingleNodeGraph('t', 'Neg'), longer), makeDoublingLoop('y', 'if')],
      ['y'],
    ),
    { streams: 1 },
  );
  const { traceEvents } = JSON.parse(await server.exportGraph(name, 'trace'));
  const kernelEvents = traceEvents.filter(({ ph, args }) => ph === 'X' && !args.op.startsWith('Copy'));
  assert.equal(kernelEvents.map((slice) => slice.name).join(' '), 'e1 e2 y.on y.twice y.next');
});
