// check-plan on deliberately invalid plans.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { makeGraph, makeIfNode, makeNode, makeTensor } from '../support/graphs.mjs';
import {
  assertPassError,
  findKernel,
  findKernels,
  makeDiamondGraph,
  makeDropEdgeStep,
  makeEditPass,
  Planner,
} from '../support/plans.mjs';
import { createFeed } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const planner = new Planner(server);
let planned;
const getKernel = (name, kernel) => findKernel(planned.plan, name, kernel);
const makeRemoveStep = (...kernels) => ({ do: 'remove', select: kernels.map(({ id }) => id) });
const makeAnnotateStep = (kernel, marks) => ({ do: 'set_attr', select: kernel.id, marks });

// The error is detected whether or not the schedule tables were updated.
async function assertCheckPlanError(detail, steps, { name } = planned) {
  await assertPassError(server, name, detail, makeEditPass(...steps), 'check-plan');
  await assertPassError(server, name, detail, makeEditPass(...steps), 'schedule', 'check-plan');
}

// The error is not a false positive: the executor fails in some execution order.
async function assertExecutionFails(steps) {
  const { name } = await planner.createPlan(makeDiamondGraph());
  await server.runPasses(name, makeEditPass(...steps), 'schedule');
  const plan = JSON.parse(await server.exportGraph(name, 'plan'));
  await assert.rejects(
    planner.runPlanOrders(plan, [createFeed(makeDiamondGraph())], planned.expected, 60),
    assert.AssertionError,
  );
}

async function assertPlanDefect(detail, ...steps) {
  await assertCheckPlanError(detail, steps);
  await assertExecutionFails(steps);
}

test('a valid plan passes and is unchanged', async () => {
  planned = await planner.assertPlanOutputs(makeDiamondGraph());
  assert.equal(planned.reports['check-plan'].changed, false);
});

test('detects a deadlock: a send is missing, or its wait can run first', async () => {
  await assertPlanDefect(
    /deadlock: "short\/WaitEvent" waits for event 0, which nothing/,
    makeRemoveStep(getKernel('top', 'SendEvent')),
  );
  await assertPlanDefect(
    /deadlock: "sum\/WaitEvent" can be queued before "short\/SendEvent"/,
    makeDropEdgeStep(getKernel('short', 'SendEvent'), getKernel('sum', 'WaitEvent')),
  );
});

test('detects a read before its write', async () => {
  await assertPlanDefect(
    /read before write: "y\/Launch" can run before "sum\/Launch", which writes "sum"/,
    makeDropEdgeStep(getKernel('sum'), getKernel('y')),
  );
  await assertPlanDefect(
    /read before write: "y\/Launch" reads "sum", which nothing writes/,
    makeRemoveStep(getKernel('sum')),
  );
});

test('detects a use after free: a Free runs early, or memory is reused early', async () => {
  await assertCheckPlanError(/use after free: "long1\/Free" can run before "long2\/Launch", which uses "long1"/, [
    makeDropEdgeStep(getKernel('long2'), getKernel('long1', 'Free')),
  ]);
  const nodes = [0, 1, 2, 3].map((i) => makeNode(`t${i}`, 'LogSoftmax', [i ? `t${i - 1}` : 'x']));
  const chain = await planner.createPlan(makeGraph([makeTensor('x', [4])], nodes, ['t3']));
  await assertCheckPlanError(
    /use after free: "t2\/Alloc" can reuse the memory of "t0\/Alloc" before "t0\/Free"/,
    [makeDropEdgeStep(findKernel(chain.plan, 't0', 'Free'), findKernel(chain.plan, 't2', 'Alloc'))],
    chain,
  );
  await assertPlanDefect(
    /use after free: .* can reuse the memory of "top\/Alloc"/,
    ...findKernels(planned.plan, 'Alloc')
      .filter(({ offset }) => offset === getKernel('long1', 'Alloc').offset)
      .map((alloc) => makeAnnotateStep(alloc, { offset: getKernel('top', 'Alloc').offset })),
  );
  const addSecondFree = {
    do: 'add',
    nodes: makeNode(
      'again',
      'Free',
      ['sum/Alloc'],
      {},
      { domain: 'passbook', outputs: [], marks: { node: 'sum', priority: 9 } },
    ),
  };
  await assertPassError(
    server,
    planned.name,
    /use after free: both "sum\/Free" and "again" release "sum"/,
    makeEditPass(addSecondFree),
    'schedule',
    'check-plan',
  );
});

test('detects a leak, in Main or of a resource that Init allocated', async () => {
  await assertPlanDefect(/leak: nothing releases "sum" of "sum\/Alloc"/, makeRemoveStep(getKernel('sum', 'Free')));
  await assertPlanDefect(/leak: nothing releases/, makeRemoveStep(getKernel('w', 'Free')));
  await assertPlanDefect(/leak: nothing releases/, makeRemoveStep(getKernel('top', 'UnloadOperator')));
});

test('detects a race between streams when an event is missing', async () => {
  await assertPlanDefect(
    /race: no event puts "short\/Launch" on stream 1 after "top\/Launch" on stream 0, which writes "top"/,
    makeRemoveStep(getKernel('top', 'SendEvent'), getKernel('short', 'WaitEvent')),
  );
  await assertPlanDefect(
    /race: no event puts .* on stream 0 after "short\/Launch" on stream 1/,
    makeRemoveStep(getKernel('sum', 'WaitEvent')),
  );
  await assertCheckPlanError(/race: .* both use event 0/, [
    makeAnnotateStep(getKernel('short', 'SendEvent'), { event: 0 }),
  ]);
});

test('detects a race with the caller: a side stream is not started or not joined', async () => {
  const source = makeGraph([makeTensor('x', [2])], [makeNode('y', 'Relu', ['x'], {}, { marks: { stream: 1 } })], ['y']);
  const sideStreamPlan = await planner.createPlan(source);
  const makeRemoveEventSteps = (task) => [
    makeRemoveStep(...['SendEvent', 'WaitEvent'].map((kernel) => findKernel(sideStreamPlan.plan, task, kernel))),
  ];
  await assertCheckPlanError(
    /race: "y\/Launch" on stream 1 can run before "Main" starts/,
    makeRemoveEventSteps('@start-streams'),
    sideStreamPlan,
  );
  await assertCheckPlanError(
    /race: "y\/Launch" on stream 1 can run after "Main" ends/,
    makeRemoveEventSteps('@join-streams'),
    sideStreamPlan,
  );
});

test('detects errors inside and around control flow', async () => {
  const makeSubgraph = (name) =>
    makeGraph([], [makeNode(`${name}1`, 'Neg', ['a']), makeNode(name, 'Exp', [`${name}1`])], [name]);
  const nodes = [
    makeNode('a', 'Relu', ['x']),
    makeIfNode('if', 'flag', makeSubgraph('t'), makeSubgraph('e')),
    makeNode('y', 'Abs', ['if']),
  ];
  const flow = await planner.createPlan(
    makeGraph([makeTensor('x', [2]), makeTensor('flag', [], 'bool')], nodes, ['y']),
    { streams: 1 },
  );
  const getFlowKernel = (name, kernel) => findKernel(flow.plan, name, kernel);
  const [done] = findKernels(flow.plan, 'BranchDone');
  const control = { id: 'if/If' };
  await assertCheckPlanError(
    /read before write: "t\/Launch" can run before "t1\/Launch"/,
    [makeDropEdgeStep(getFlowKernel('t1'), getFlowKernel('t'))],
    flow,
  );
  await assertCheckPlanError(
    /read before write: "if\/If" can run before "a\/Launch"/,
    [makeDropEdgeStep(getFlowKernel('a'), control)],
    flow,
  );
  await assertCheckPlanError(
    /use after free: "a\/Free" can run before "if\/If"/,
    [makeDropEdgeStep(control, getFlowKernel('a', 'Free'))],
    flow,
  );
  await assertCheckPlanError(
    /use after free: "if\/If" can reuse the memory of "a\/Alloc"/,
    [makeAnnotateStep(getFlowKernel('t1', 'Alloc'), { offset: getFlowKernel('a', 'Alloc').offset })],
    flow,
  );
  await assertCheckPlanError(
    /leak: nothing releases .* of "if\/If"/,
    [makeRemoveStep(getFlowKernel('if', 'Free'))],
    flow,
  );
  await assertCheckPlanError(
    /deadlock: "if\/BranchDone" signals nothing/,
    [makeDropEdgeStep(done, getFlowKernel('if', 'WaitAnyone'))],
    flow,
  );
  await assertCheckPlanError(/deadlock: the node's control frame lacks a kernel/, [makeRemoveStep(done)], flow);
});

test('detects tables that do not match the edges', async () => {
  const [launch, assertPlanError] = [
    getKernel('y'),
    (detail, step) => assertPassError(server, planned.name, detail, makeEditPass(step), 'check-plan'),
  ];
  await assertPlanError(
    /deadlock: "y\/Launch" waits for \d+ signals.*run "schedule" again/,
    makeAnnotateStep(launch, { indegree: launch.indegree + 1 }),
  );
  await assertPlanError(
    /read before write: "y\/Launch" waits for/,
    makeAnnotateStep(launch, { indegree: launch.indegree - 1 }),
  );
  await assertPlanError(
    /deadlock: "y\/Launch" lacks ".*" in mark "watchers"/,
    makeAnnotateStep(launch, { watchers: [] }),
  );
  await assertPlanError(
    /mark "watchers" of "y\/Launch" lists \d+ kernels, but the edges give \d+/,
    makeAnnotateStep(launch, { watchers: [...launch.watchers, getKernel('top').id] }),
  );
  await server.runPasses(
    planned.name,
    makeEditPass(makeAnnotateStep(launch, { watchers: [...launch.watchers].reverse() })),
    'check-plan',
  );
});

// GraphEngine's final check is quadratic.
test('the step count of the check is linear in the kernel count, also when a tensor is live throughout', async () => {
  const measureStepsPerKernel = async (size) => {
    const nodes = [makeNode('a0', 'Relu', ['x'])];
    for (let i = 1; i < size; i++)
      nodes.push(
        makeNode(`b${i}`, 'Add', [`a${i - 1}`, 'a0']),
        makeNode(`c${i}`, 'Neg', [`a${i - 1}`]),
        makeNode(`a${i}`, 'Mul', [`b${i}`, `c${i}`]),
      );
    const name = await server.submitGraph(makeGraph([makeTensor('x', [4])], nodes, [nodes.at(-1).name]));
    const { stats } = (await server.runPasses(name, 'assign-streams', 'lower', 'schedule', 'check-plan')).passes.at(-1);
    return stats.steps / stats.kernels;
  };
  const [small, large] = [await measureStepsPerKernel(100), await measureStepsPerKernel(1000)];
  assert.ok(large < 1.2 * small, `steps per kernel: ${small} for the small plan, ${large} for the large plan`);
});
