// The executor of plans, through `execute`, `compare`, `bisect` and `verify`. It also runs under ThreadSanitizer.
import assert from 'node:assert/strict';
import { existsSync, readFileSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { describe, test } from 'node:test';
import { makeResnet } from '../bench/models.mjs';
import { makeGraph, makeInt64Vector, makeLiteral, makeNode, makeTensor, makeWeights } from '../support/graphs.mjs';
import { readNpz, writeNpz } from '../support/mpi.mjs';
import { makeDecoderFeed, makeOptimumDecoder } from '../support/optimum-decoder.mjs';
import { findKernel, makeDiamondGraph, makeEditPass, makeInt64Tensor, Planner } from '../support/plans.mjs';
import { createControlFlowGraph } from '../support/random-flow.mjs';
import { assertSameOutputs, createFeed, ort } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';
import { runtimeSkipReason } from '../support/tools.mjs';

const server = startSharedServer();
const planner = new Planner(server);
const getPath = (name) => join(server.directory, name);
const makeShardPass = (devices, cut) => ({ name: 'shard', params: { devices, cut } });
const postRequest = (graph, route, body = {}) => server.requestJson('POST', `/v1/graphs/${graph}/${route}`, body);
const diamond = makeDiamondGraph();

function runExecute(graph, feed, ...options) {
  for (const name of ['out.npz', 'trace.json']) rmSync(getPath(name), { force: true });
  writeNpz(getPath('in.npz'), feed);
  return server.runCli('execute', graph, '--url', server.url, '--inputs', 'in.npz', '-o', 'out.npz', ...options);
}

function getOutputs(graph, feed, ...options) {
  const { status, stderr } = runExecute(graph, feed, ...options);
  assert.deepEqual([status, stderr], [0, '']);
  return readNpz(getPath('out.npz'));
}

function assertRefused(expected, graph, feed, ...options) {
  const { status, stderr } = runExecute(graph, feed, ...options);
  assert.match(stderr, expected);
  assert.deepEqual([status, existsSync(getPath('out.npz')), existsSync(getPath('trace.json'))], [2, false, false]);
}

function getTraceEvents(graph, feed, ...options) {
  getOutputs(graph, feed, '--trace', 'trace.json', ...options);
  return JSON.parse(readFileSync(getPath('trace.json'))).traceEvents;
}

describe('execute', { skip: runtimeSkipReason }, () => {
  test('the trace has each launch on its stream, after those that it depends on', async () => {
    const { name, plan } = await planner.createPlan(diamond);
    const events = getTraceEvents(name, createFeed(diamond), '--runs', '3');
    assert.deepEqual(
      events.filter(({ cat }) => cat === 'stage').map((event) => event.name),
      ['Init', 'Main', 'Main', 'Main', 'DeInit'],
    );
    const getSlices = (node) => events.filter((event) => event.cat === 'Launch' && event.name === node);
    const getTrackName = ({ tid }) =>
      events.find((event) => event.name === 'thread_name' && event.tid === tid).args.name;
    assert.notEqual(findKernel(plan, 'short').stream, findKernel(plan, 'sum').stream);
    for (const [before, after] of [
      ['top', 'short'],
      ['short', 'sum'],
      ['long3', 'sum'],
    ]) {
      assert.deepEqual(getSlices(before).map(getTrackName), Array(3).fill(`stream ${findKernel(plan, before).stream}`));
      for (const [run, { ts, dur }] of getSlices(before).entries())
        assert.ok(ts + dur <= getSlices(after)[run].ts + 0.002);
    }
    assert.ok(events.find(({ ph }) => ph === 'C').args.bytes > 0);
    const plainEvents = getTraceEvents(name, createFeed(diamond), '--version', '1', '--runs', '2');
    assert.deepEqual(
      plainEvents.filter(({ ph }) => ph === 'X').map((event) => event.name),
      ['Init', 'Main', 'Main'],
    );
  });

  test('a seed reproduces an order, and seeds differ', async () => {
    const nodes = ['Relu', 'Neg', 'Abs', 'Exp', 'Tanh', 'Sin'].map((op) => makeNode(op, op, ['x']));
    const source = makeGraph(
      [makeTensor('x', [4])],
      nodes,
      nodes.map(({ name }) => name),
    );
    const { name } = await planner.createPlan(source);
    const [first, repeated, other] = ['1', '1', '2'].map((seed) =>
      getTraceEvents(name, createFeed(source), '--seed', seed)
        .filter(({ cat }) => cat === 'Launch')
        .map((event) => event.name),
    );
    assert.deepEqual(first, repeated);
    assert.notDeepEqual(first, other);
  });

  test('bad inputs and options are refused, and nothing is written', async () => {
    const [{ name }, feed] = [await planner.createPlan(diamond), createFeed(diamond)];
    assertRefused(/the input "x" \(float32\[8,64\]\) is missing/, name, {}, '--trace', 'trace.json');
    assertRefused(
      /wrong shape: float32\[4,64\]; expected float32\[8,64\]/,
      name,
      createFeed(makeDiamondGraph([4, 64])),
    );
    assertRefused(/--runs must be from 1 to 1000000, not "0"/, name, feed, '--runs', '0');
    assertRefused(/--seed must be an integer, not "one"/, name, feed, '--seed', 'one');
    assertRefused(/--seed requires a version after "lower"/, name, feed, '--seed', '1', '--version', '1');
    assertRefused(/--hostfile requires .* before "lower"/, name, feed, '--hostfile', 'in.npz');
    for (const path of ['./out.npz', 'in.npz'])
      assertRefused(/give another file with --trace/, name, feed, '--trace', path);
  });

  test('an invalid shape is reported, although a view has no launch', async () => {
    const nodes = [makeInt64Vector('shape', [2, 3]), makeNode('y', 'Reshape', ['x', 'shape'])];
    const source = makeGraph([makeTensor('x', ['n'])], nodes, ['y']);
    const { name } = await planner.createPlan(source);
    assert.deepEqual(getOutputs(name, createFeed(source, { n: 6 })).y.dims, [2, 3]);
    for (const n of [5, 7])
      assertRefused(/"y\/CopyD2D": a buffer has \d+ bytes, but its shape needs 24/, name, createFeed(source, { n }));
  });

  test('a loop that outruns the queue of its stream stacks all slices', async () => {
    const body = makeGraph(
      [makeTensor('index', [], 'int64'), makeTensor('continues', [], 'bool'), makeTensor('state', [1024])],
      [makeNode('next', 'Neg', ['state'])],
      ['continues', 'next', 'index'],
    );
    const loop = makeNode('loop', 'Loop', ['count', '', 'x'], {}, { graphs: { body }, outputs: ['y', 'indexes'] });
    const source = makeGraph([makeTensor('x', [1024]), makeTensor('count', [], 'int64')], [loop], ['y', 'indexes']);
    const feed = { ...createFeed(source), count: makeInt64Tensor(3000) };
    const { y, indexes } = getOutputs((await planner.createPlan(source)).name, feed);
    assert.deepEqual([y.data, indexes.data], [feed.x.data, BigInt64Array.from({ length: 3000 }, (_, i) => BigInt(i))]);
  });

  test('a large weight is loaded whole', async () => {
    const nodes = [makeWeights('w', [200, 101]), makeNode('y', 'MatMul', ['x', 'w'])];
    await planner.assertPlanOutputs(makeGraph([makeTensor('x', [2, 200])], nodes, ['y']), { orders: 0 });
  });

  test('nested control flow runs on threads', async () => {
    for (const seed of [1, 2]) {
      const [source, model] = [false, true].map((asOnnx) => createControlFlowGraph(seed, { asOnnx }));
      const feeds = Array(4).fill({ ...createFeed(source), turns: makeInt64Tensor(3), k: makeInt64Tensor(seed) });
      await planner.assertPlanOutputs(source, { model, feeds, orders: 0, streams: 4 });
    }
  });

  test('strings, sequences, captures, sparse constants and defaults reach the operators', async () => {
    const body = makeGraph(
      [makeTensor('item', [1, 2])],
      [makeNode('sum', 'Add', ['item', 'offset'])],
      [makeTensor('sum', [1, 2])],
    );
    const sparse = {
      shape: [2, 2],
      values: makeLiteral([5, 7], [2]),
      indices: makeLiteral([0, 1, 1, 0], [2, 2], 'int64'),
    };
    const nodes = [
      makeNode('sparse', 'Const', [], { value: { type: 'sparse', value: sparse } }),
      makeNode('shifted', 'Add', ['x', 'sparse']),
      makeNode('text', 'Cast', ['shifted'], { to: 8 }),
      makeNode('suffix', 'Const', [], { value: makeLiteral(['8', '9'], [1, 2], 'string') }),
      makeNode('joined', 'Concat', ['text', 'suffix'], { axis: 0 }),
      makeNode('numbers', 'Cast', ['joined'], { to: 1 }),
      makeNode('rows', 'SplitToSequence', ['numbers']),
      makeNode('mapped', 'SequenceMap', ['rows'], {}, { graphs: { body } }),
      makeNode('y', 'ConcatFromSequence', ['mapped'], { axis: 1 }),
    ];
    const inputs = [makeTensor('x', [2, 2]), { ...makeTensor('offset', [1]), default: makeLiteral([100], [1]) }];
    const { name } = await planner.createPlan(makeGraph(inputs, nodes, ['y']));
    const { y } = getOutputs(name, { x: new ort.Tensor('float32', [1, 2, 3, 4], [2, 2]) });
    assert.deepEqual([...y.data], [101, 107, 110, 104, 108, 109]);
  });
});

describe('the plan of a sharded graph', { skip: runtimeSkipReason }, () => {
  const image = createFeed({ inputs: [makeTensor('x', [1, 2, 32, 32])] });
  const cases = [
    ['the weights', makeOptimumDecoder(), makeShardPass(3, 'tensor'), makeDecoderFeed([5, 90, 17], 4), /AllReduce/],
    ['the height', makeResnet(2, 2), makeShardPass(4, 'H'), image, /HaloExchange/],
    [
      'a batch of fewer rows than devices',
      makeDiamondGraph(['n', 64]),
      makeShardPass(4, 'N'),
      createFeed(makeDiamondGraph(['n', 64])),
      /AllGather/,
    ],
  ];
  for (const [subject, source, pass, feed, collective] of cases)
    test(`${pass.params.devices} threads divide ${subject}`, async () => {
      const { name, plan, expected } = await planner.assertPlanOutputs(source, {
        first: [pass],
        feeds: [feed, feed],
        orders: 1,
      });
      assert.match(String(plan.kernels.map(({ op }) => op)), collective);
      const ranks = getTraceEvents(name, feed)
        .filter(({ cat }) => cat === 'Launch')
        .map(({ pid }) => pid);
      assert.equal(new Set(ranks).size, pass.params.devices);
      assertSameOutputs(readNpz(getPath('out.npz')), expected[0]);
    });

  test('a failure on one rank stops all, and its cause is reported', async () => {
    const nodes = [
      makeWeights('table', [4, 3]),
      makeNode('rows', 'Gather', ['table', 'x']),
      makeNode('y', 'Relu', ['rows']),
    ];
    const source = makeGraph([makeTensor('x', ['batch'], 'int64')], nodes, ['y']);
    const { name } = await planner.createPlan(source, { first: [makeShardPass(3, 'N')] });
    const x = new ort.Tensor('int64', [0n, 77n, 2n], [3]);
    for (const options of [[], ['--seed', '1']])
      assertRefused(/^passbook: the plan fails: rank 1: "rows[^"]*": .*idx=77/, name, { x }, ...options);
  });
});

describe('compare, bisect and verify', { skip: runtimeSkipReason }, () => {
  test('verify accepts every stage, from either side', async () => {
    const name = await server.submitGraph(makeDiamondGraph(['n', 64]));
    for (const passes of [[makeShardPass(2, 'N'), 'assign-streams', 'lower'], ['schedule']])
      await postRequest(name, 'passes', { passes, verify: true });
    for (const [from, to] of [
      [1, 4],
      [5, 1],
    ])
      assert.equal((await postRequest(name, 'compare', { from, to })).verdict, 'equal');
  });

  test('bisect finds the edit that broke a plan', async () => {
    const { name, plan } = await planner.createPlan(diamond);
    const loader = plan.kernels.find(({ kernel, op }) => kernel === 'LoadOperator' && op === 'Tanh');
    await server.runPasses(name, makeEditPass({ do: 'set_attr', select: loader.id, marks: { op: 'Sin' } }));
    assert.equal((await postRequest(name, 'compare', { from: 1 })).verdict, 'different');
    assert.equal((await postRequest(name, 'bisect')).first_bad, 5);
  });

  test('a plan that draws random numbers is inconclusive, and one with an unknown operator is unrunnable', async () => {
    for (const [verdict, node] of [
      ['inconclusive', makeNode('y', 'RandomUniformLike', ['x'])],
      ['unrunnable', makeNode('y', 'Own', ['x'], {}, { domain: 'acme' })],
    ]) {
      const { name } = await planner.createPlan(makeGraph([makeTensor('x', [4])], [node], [makeTensor('y', [4])]));
      const from = verdict === 'unrunnable' ? 4 : 1;
      assert.equal((await postRequest(name, 'compare', { from, to: 3 })).verdict, verdict);
    }
  });
});
