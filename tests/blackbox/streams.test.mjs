// assign-streams, and how lower converts streams and events.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { makeGraph, makeIfNode, makeNode, makeTensor, makeWeights } from '../support/graphs.mjs';
import {
  assertPassError,
  findKernel,
  findKernels,
  isReachable,
  makeDiamondGraph,
  makeEditPass,
  Planner,
} from '../support/plans.mjs';
import { assertSameBehaviour, createFeed } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const planner = new Planner(server);
const x = makeTensor('x', [2, 4]);
const makeStreamNode = (stream, name, op, inputs, marks) =>
  makeNode(name, op, inputs, {}, { marks: { stream, ...marks } });
const makeAssignStreamsPass = (params) => ({ name: 'assign-streams', params });

async function assignStreams(source, params) {
  const name = await server.submitGraph(source);
  const [report] = (await server.runPasses(name, makeAssignStreamsPass(params))).passes;
  const rows = await server.querySql('SELECT name, marks FROM nodes WHERE graph = ? AND marks IS NOT NULL', name);
  return { name, report, marks: Object.fromEntries(rows.map(([label, marks]) => [label, JSON.parse(marks)])) };
}

test('the critical path stays on stream 0, and the model is unchanged', async () => {
  const { name, marks, report } = await assignStreams(makeDiamondGraph(), { streams: 3 });
  assert.deepEqual(marks, {
    top: { stream: 0, sends: [0] },
    short: { stream: 1, waits: [0], sends: [1] },
    long1: { stream: 0 },
    long2: { stream: 0 },
    long3: { stream: 0 },
    sum: { stream: 0, waits: [1] },
    y: { stream: 0 },
  });
  assert.equal(report.stats.estimated_ns, report.stats.critical_path_ns);
  assert.ok(report.stats.work_ns > report.stats.estimated_ns);
  await assertSameBehaviour(server, name, [createFeed(makeDiamondGraph())]);
  assert.equal((await server.runPasses(name, makeAssignStreamsPass({ streams: 1 }))).passes[0].changed, false);
  const { stats } = (await server.runPasses(name, makeAssignStreamsPass({ streams: 1, reset: true }))).passes[0];
  assert.deepEqual([stats.streams, stats.events], [1, 0]);
});

test('equal paths are distributed over at most the allowed stream count', async () => {
  const paths = Array.from({ length: 12 }, (_, i) => makeNode(`p${i}`, 'Elu', ['x'], { alpha: i + 0.5 }));
  const source = makeGraph(
    [x],
    [
      ...paths,
      makeNode(
        'y',
        'Sum',
        paths.map(({ name }) => name),
      ),
    ],
    ['y'],
  );
  const { marks } = await assignStreams(source, { streams: 3 });
  const loads = [0, 1, 2].map((stream) => paths.filter(({ name }) => marks[name].stream === stream).length);
  assert.equal(loads[0] + loads[1] + loads[2], 12);
  assert.ok(Math.min(...loads) >= 3, String(loads));
});

test('explicit streams are kept, and transitively implied events are omitted', async () => {
  const nodes = [
    makeStreamNode(0, 'a', 'Relu', ['x']),
    makeNode('b', 'Neg', ['a'], { stream_id: 5 }),
    makeStreamNode(2, 'c', 'Add', ['a', 'b']),
    makeStreamNode(2, 'd', 'Mul', ['a', 'c']),
  ];
  const { marks, report } = await assignStreams(makeGraph([x], nodes, ['d']), { streams: 2 });
  assert.deepEqual(marks, {
    a: { stream: 0, sends: [0] },
    b: { stream: 5, waits: [0], sends: [1] },
    c: { stream: 2, waits: [1] },
    d: { stream: 2 },
  });
  assert.equal(report.stats.implied_events, 2);
  nodes[1] = makeStreamNode(5, 'b', 'Neg', ['a']);
  await planner.assertPlanOutputs(makeGraph([x], nodes, ['d']), { orders: 20 });
});

test('a control edge across streams gets an event too', async () => {
  const nodes = [makeStreamNode(0, 'a', 'Relu', ['x']), { ...makeStreamNode(1, 'b', 'Neg', ['x']), after: ['a'] }];
  const { marks } = await assignStreams(makeGraph([x], nodes, ['a', 'b']));
  assert.deepEqual([marks.a.sends, marks.b.waits], [[0], [0]]);
});

test('waits come before the launch, sends after it, and a buffer outlives its use on another stream', async () => {
  const { plan } = await planner.assertPlanOutputs(makeDiamondGraph(), { orders: 20 });
  const [wait, launch, send] = ['WaitEvent', 'Launch', 'SendEvent'].map((kernel) => findKernel(plan, 'short', kernel));
  assert.ok(wait.watchers.includes(launch.id) && launch.watchers.includes(send.id));
  const access = findKernel(plan, 'short', 'AccessMemCrossStream');
  assert.deepEqual([access.stream, access.operands], [1, findKernel(plan, 'top', 'Alloc').results]);
  assert.ok(launch.operands.includes(access.results[0]));
  assert.ok(isReachable(plan, findKernel(plan, 'sum', 'WaitEvent'), findKernel(plan, 'top', 'Free')));
});

test("side streams are started, joined and cleaned between NoOps, with events numbered after the model's", async () => {
  const { plan } = await planner.createPlan(makeDiamondGraph());
  const sends = findKernels(plan, 'SendEvent').sort((a, b) => a.event - b.event);
  assert.deepEqual(
    sends.map(({ event, node: from, stream }) => `${event} ${from} ${stream}`),
    ['0 top 0', '1 short 1', '2 @start-streams 0', '3 @join-streams 1', '4 @clean-streams 0'],
  );
  for (const send of sends.slice(2)) {
    const [first, last] = findKernels(plan, 'NoOp').filter((kernel) => kernel.node === send.node);
    assert.ok(isReachable(plan, first, send) && isReachable(plan, send, last));
  }
  assert.deepEqual(
    findKernels(plan, 'CleanStream').map(({ stream }) => stream),
    [1],
  );
  assert.equal(plan.events, 5);
  assert.ok(plan.kernels.every(({ stage, stream }) => stage !== 'init' || !stream));
  assert.equal((await planner.createPlan(makeDiamondGraph(), { streams: 1 })).plan.events, 0);
});

test('lower adds the events that explicit streams lack', async () => {
  const nodes = [
    makeStreamNode(1, 'a', 'Relu', ['x']),
    makeStreamNode(2, 'b', 'Neg', ['a']),
    makeStreamNode(1, 'c', 'Add', ['a', 'b']),
  ];
  const { plan } = await planner.assertPlanOutputs(makeGraph([x], nodes, ['c']), { streams: 0, orders: 20 });
  assert.deepEqual([findKernel(plan, 'b', 'WaitEvent').event, findKernel(plan, 'c', 'WaitEvent').event], [0, 1]);
});

test("a body's result from a side stream is transferred to the stream of the body's owner", async () => {
  const makeBranch = (name, op) => makeGraph([], [makeStreamNode(2, name, op, ['x'])], [name]);
  const source = makeGraph(
    [x, makeTensor('flag', [], 'bool')],
    [makeIfNode('y', 'flag', makeBranch('t', 'Relu'), makeBranch('e', 'Neg'))],
    ['y'],
  );
  const { plan } = await planner.assertPlanOutputs(source, {
    feeds: [1, 2, 3].map((seed) => createFeed(source, {}, seed)),
  });
  const [result] = findKernel(plan, 't', 'Alloc').results;
  const access = findKernels(plan, 'AccessMemCrossStream').find(({ operands }) => operands[0] === result);
  assert.equal(access.stream, 0);
  assert.ok(findKernels(plan, 'BranchDone').some(({ operands }) => operands.includes(access.results[0])));
});

test('collectives have a dedicated stream and a total order', async () => {
  const nodes = [makeWeights('w', [4, 4]), makeNode('a', 'MatMul', ['x', 'w']), makeNode('b', 'Relu', ['x'])];
  const source = makeGraph([makeTensor('x', [6, 4])], nodes, ['a', 'b']);
  const { plan } = await planner.createPlan(source, { first: ['shard'] });
  const [gathers, others] = [true, false].map((isCollective) =>
    findKernels(plan, 'Launch').filter(({ op }) => (op === 'AllGather') === isCollective),
  );
  assert.deepEqual(
    gathers.map(({ stream }) => stream),
    [2, 2],
  );
  assert.ok(others.every(({ stream }) => stream < 2));
  assert.ok(isReachable(plan, ...gathers));
  assert.equal(gathers[0].operands[3], plan.feeds.find(({ name }) => name === 'notifies').slot);
  assert.equal(plan.attrs.deployment.length, 2);
  const { reports } = await planner.createPlan(source, { first: ['shard'], streams: 1 });
  assert.match(reports['assign-streams'].notes[0].reason, /share the only stream/);
  await planner.assertPlanOutputs(source, { first: ['shard', 'merge-ranks'] });
  const wrapped = await planner.createPlan(source, {
    first: ['shard', { name: 'partition', params: { limits: { nodes: 99 } } }],
  });
  assert.ok(findKernels(wrapped.plan, 'Launch').every(({ op, stream }) => (op === 'AllGather') === (stream === 2)));
});

test('an AllReduce of another domain that shard reused is a collective too', async () => {
  const reduce = makeNode('y', 'HcomAllReduce', ['sum'], { lowering: 'default' }, { domain: 'ge' });
  const name = await server.submitGraph(
    makeGraph([makeTensor('x', [4, 3])], [makeNode('sum', 'ReduceSum', ['x']), reduce], ['y']),
  );
  await server.runPasses(name, 'shard', 'assign-streams');
  const streams = await server.querySql(
    "SELECT marks ->> 'stream' FROM nodes WHERE graph = ? AND op = 'HcomAllReduce'",
    name,
  );
  assert.deepEqual(streams, [[3]]);
  await server.runPasses(name, 'lower', 'schedule', 'check-plan');
});

test('an event needs exactly one sender and one receiver, and a stream must be a small number', async () => {
  const { name } = await assignStreams(makeDiamondGraph());
  const makeAnnotatePass = (select, marks) => makeEditPass({ do: 'set_attr', select, marks });
  const rerunHint = 'run "assign-streams" again';
  for (const [detail, select, marks] of [
    [`"short".*event 0 has no sender; ${rerunHint}`, 'top', { sends: [] }],
    [`"short".*event 1 has no receiver; ${rerunHint}`, 'sum', { waits: [] }],
    ['"long1".*event 0 has another sender, "top"', 'long1', { sends: [0] }],
    ['"y".*event 1 has another receiver, "sum"', 'y', { waits: [1] }],
    ['"y".*"waits" must list event numbers', 'y', { waits: ['one'] }],
    ['"y".*"stream" must be an integer from 0 to 255', 'y', { stream: 256 }],
  ])
    await assertPassError(server, name, new RegExp(detail), makeAnnotatePass(select, marks), 'lower');
  await assertPassError(
    server,
    name,
    /"stream" must be an integer/,
    makeAnnotatePass('y', { stream: 'fast' }),
    'assign-streams',
  );
  await server.runPasses(name, makeAnnotatePass('top', { sends: [] }), 'assign-streams', 'lower');
});

test('assign-streams repairs the events that a later pass moved into a call', async () => {
  const { name } = await assignStreams(makeDiamondGraph(['n', 64]));
  await server.runPasses(
    name,
    { name: 'partition', params: { limits: { nodes: 2 } } },
    'assign-streams',
    'lower',
    'schedule',
    'check-plan',
  );
});

// GraphEngine only logs an ordering edge that it cannot add.
test('an event that contradicts the data dependencies is an error, and one that only contradicts the node order is kept', async () => {
  const makeNodePair = (input) => [
    makeStreamNode(0, 'a', 'Relu', ['x'], { waits: [0] }),
    makeStreamNode(1, 'b', 'Neg', [input], { sends: [0] }),
  ];
  const name = await server.submitGraph(makeGraph([x], makeNodePair('a'), ['a', 'b']));
  await assertPassError(server, name, /the events would deadlock.*cycle: "a" -> "b" -> "a"/, 'lower');
  const { launches } = await planner.assertPlanOutputs(makeGraph([x], makeNodePair('x'), ['a', 'b']), { streams: 0 });
  assert.ok(launches.every((order) => String(order) === 'b,a'));
});
