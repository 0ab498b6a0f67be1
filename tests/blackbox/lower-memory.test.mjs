// In-place launches, reordering and `capacity`, and check-plan's proofs of them.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import {
  makeConstant,
  makeGraph,
  makeIfNode,
  makeNode,
  makeScalar,
  makeTensor,
  makeWeights,
  Random,
} from '../support/graphs.mjs';
import {
  assertPassError,
  findKernel,
  findKernels,
  isReachable,
  makeDropEdgeStep,
  makeEditPass,
  Planner,
} from '../support/plans.mjs';
import { listSeeds } from '../support/random-graph.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const planner = new Planner(server);
const x = makeTensor('x', [4, 16]);
const makeLowerPass = (params) => ({ name: 'lower', params });
const makeAnnotateStep = (kernel, marks) => ({ do: 'set_attr', select: kernel.id, marks });
const makeOutputGraph = (...nodes) => makeGraph([x], [...nodes, makeNode('y', 'Abs', [nodes.at(-1).name])], ['y']);
const listInPlaceLaunches = (plan) =>
  findKernels(plan, 'Launch')
    .filter((launch) => 'in_place' in launch)
    .map((launch) => `${launch.node}:${launch.in_place}`);
const listLaunchedNodes = (plan) =>
  findKernels(plan, 'Launch')
    .sort((a, b) => a.priority - b.priority)
    .map((launch) => launch.node);
const runOnOneStream = (source) => planner.assertPlanOutputs(source, { streams: 0, orders: 2 });

async function lowerGraph(source, params) {
  const name = await server.submitGraph(source);
  const { passes } = await server.runPasses(name, makeLowerPass(params), 'schedule', 'check-plan');
  return { name, stats: passes[0].stats, plan: JSON.parse(await server.exportGraph(name, 'plan')) };
}

const assertBrokenPlan = ({ name }, detail, ...steps) =>
  assertPassError(server, name, detail, makeEditPass(...steps), 'schedule', 'check-plan');

// Returns a node of an unknown operator with an output of `bytes` bytes.
const makeSizedNode = (name, inputs, bytes, overrides) =>
  makeNode(
    name,
    'Step',
    inputs,
    { lowering: 'default' },
    { domain: 'acme', outputs: [makeTensor(name, [bytes], 'uint8')], ...overrides },
  );

// Returns a graph whose buffers have the given lifetimes, from `begin` up to but excluding `end`.
function makeAllocationGraph(buffers, { prefix = '', stream } = {}) {
  const events = buffers
    .flatMap(({ begin, end, bytes }, index) => [
      { time: begin, index, bytes },
      { time: end, index, bytes: 0 },
    ])
    .sort((a, b) => a.time - b.time || a.bytes - b.bytes);
  const nodes = events.map(({ index, bytes }) =>
    makeSizedNode(`${prefix}${bytes ? 'b' : 'use'}${index}`, bytes ? [] : [`${prefix}b${index}`], bytes, {
      marks: stream === undefined ? undefined : { stream },
    }),
  );
  return makeGraph([x], [...nodes, makeNode('y', 'Abs', ['x'])], ['y']);
}

// Cuts a rectangle of time and memory into `count` buffers, which therefore fit `capacity` without a gap.
function createPerfectPacking(random, count, capacity) {
  const buffers = [{ begin: 0, end: 256, bytes: capacity }];
  while (buffers.length < count) {
    const buffer = random.pickItem(buffers);
    if (buffer.end - buffer.begin < 2 || buffer.bytes < 128) continue;
    const other = { ...buffer };
    if (random.nextBoolean(0.5)) buffer.end = other.begin = random.nextInteger(buffer.begin + 1, buffer.end - 1);
    else {
      buffer.bytes = 64 * random.nextInteger(1, buffer.bytes / 64 - 1);
      other.bytes -= buffer.bytes;
    }
    buffers.push(other);
  }
  return buffers;
}

test('a chain of elementwise operators needs one buffer, and two with in_place=false', async () => {
  const source = makeOutputGraph(
    makeNode('a', 'Relu', ['x']),
    makeNode('b', 'Tanh', ['a']),
    makeNode('c', 'Mul', ['b', 'b']),
  );
  const { name, plan, reports } = await runOnOneStream(source);
  assert.deepEqual(listInPlaceLaunches(plan), ['b:0', 'c:0']);
  const { arena_bytes: arenaBytes, peak_live_bytes: peakBytes, in_place: launchCount } = reports.lower.stats;
  assert.deepEqual([arenaBytes, peakBytes, launchCount], [256, 256, 2]);
  const counters = JSON.parse(await server.exportGraph(name, 'trace')).traceEvents.filter(({ ph }) => ph === 'C');
  assert.deepEqual(
    counters.map(({ args }) => args.bytes),
    [256, 0],
  );
  const { stats } = await lowerGraph(source, { in_place: false });
  assert.deepEqual([stats.arena_bytes, stats.in_place], [512, 0]);
});

test('a launch overwrites no graph input, weight, broadcast input, other dtype, or input of an unsafe operator', async () => {
  const { plan } = await runOnOneStream(
    makeOutputGraph(
      makeWeights('w', [4, 16]),
      makeNode('scaled', 'Mul', ['w', 'x']),
      makeNode('mean', 'ReduceMean', ['x'], { keepdims: 1 }),
      makeNode('centred', 'Sub', ['mean', 'scaled']),
      makeNode('logits', 'LogSoftmax', ['centred']),
      makeNode('truncated', 'Cast', ['logits'], { to: 6 }),
      makeNode('power', 'Pow', ['x', 'truncated']),
      makeNode('maximum', 'Max', ['x', 'power']),
    ),
  );
  assert.deepEqual(listInPlaceLaunches(plan), ['centred:1']);
});

// Runs each of `cases`, [op, inputs, attrs, domain], in place. The input "@" is the tensor to overwrite.
async function assertInPlaceOutputs(cases, shape, dtype) {
  const inputs = [
    makeTensor('x', shape, dtype),
    makeTensor('full', shape, dtype),
    makeTensor('scalar', [], dtype),
    makeTensor('row', [shape[2]], dtype),
    makeTensor('column', [shape[1], 1], dtype),
    makeTensor('channel', [shape[1]], dtype),
    makeTensor('mask', [shape[2]], 'bool'),
  ];
  // Each copy has its own input, so that `lower` does not merge them.
  const nodes = cases.flatMap(([op, operands, attrs, domain], i) => [
    makeNode(`copy${i}`, 'Concat', [`x${i}`], { axis: 0 }),
    makeNode(
      `op${i}`,
      op,
      operands.map((name) => (name === '@' ? `copy${i}` : name)),
      attrs,
      { domain },
    ),
    makeNode(`y${i}`, 'Concat', [`op${i}`], { axis: 0 }),
  ]);
  const source = makeGraph(
    [...inputs, ...cases.map((_, i) => makeTensor(`x${i}`, shape, dtype))],
    nodes,
    cases.map((_, i) => `y${i}`),
    {
      opsets: [
        { domain: '', version: 23 },
        { domain: 'com.microsoft', version: 1 },
      ],
    },
  );
  const { plan } = await planner.assertPlanOutputs(source, { streams: 0, orders: 1 });
  assert.deepEqual(
    listInPlaceLaunches(plan).sort(),
    cases.map(([, operands], i) => `op${i}:${operands.indexOf('@')}`).sort(),
  );
}

const listUnaryCases = (ops) => ops.split(/\s+/).map((op) => [op, ['@']]);
const listBinaryCases = (ops) =>
  ops.split(' ').flatMap((op) => [
    [op, ['@', '@']],
    ...['full', 'scalar', 'row', 'column'].flatMap((other) => [
      [op, ['@', other]],
      [op, [other, '@']],
    ]),
  ]);

test('each operator that runs in place gives the results of separate buffers, also with broadcasting', async () => {
  const unaryCases = listUnaryCases(`Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu
    HardSigmoid HardSwish LeakyRelu Log Mish Neg Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softmax
    Softplus Softsign Sqrt Tan Tanh ThresholdedRelu`);
  const otherCases = [
    ...['Sum', 'Min', 'Max'].flatMap((op) => [
      [op, ['@', 'row']],
      [op, ['@', 'column', 'full']],
    ]),
    ['PRelu', ['@', 'column']],
    ['Clip', ['@', 'scalar']],
    ['Mod', ['row', '@'], { fmod: 1 }],
    ['Where', ['mask', '@', 'column']],
    ['Where', ['mask', 'scalar', '@']],
    ['Softmax', ['@'], { axis: 1 }],
    ['LayerNormalization', ['@', 'row', 'row']],
    ['RMSNormalization', ['@', 'row']],
    ['InstanceNormalization', ['@', 'channel', 'channel']],
    ['BatchNormalization', ['@', 'channel', 'channel', 'channel', 'channel'], { epsilon: 9.5 }],
    ['BiasGelu', ['@', 'row'], {}, 'com.microsoft'],
  ];
  await assertInPlaceOutputs(
    [...unaryCases, ...listBinaryCases('Add Sub Mul Div Pow'), ...otherCases],
    [2, 3, 37],
    'float32',
  );
  await assertInPlaceOutputs(
    [['BitwiseNot', ['@']], ...listBinaryCases('BitwiseAnd BitwiseOr BitwiseXor')],
    [2, 3, 37],
    'int64',
  );
  await assertInPlaceOutputs([['Not', ['@']], ...listBinaryCases('And Or Xor')], [2, 3, 37], 'bool');
});

test('the Gelu operators run in place on a tensor of several tiles', () =>
  assertInPlaceOutputs(
    [
      ['Gelu', ['@']],
      ['Gelu', ['@'], { approximate: 'tanh' }],
      ['Gelu', ['@'], {}, 'com.microsoft'],
      ['QuickGelu', ['@'], {}, 'com.microsoft'],
    ],
    [2, 3, 11111],
    'float32',
  ));

// `b` and `c` read `a`, the latter through a view.
const makeSharedInputGraph = () =>
  makeOutputGraph(
    makeConstant('shape', [1, 4, 16], [3], 'int64'),
    makeNode('a', 'Relu', ['x']),
    makeNode('view', 'Reshape', ['a', 'shape']),
    makeNode('b', 'Exp', ['a']),
    makeNode('c', 'Neg', ['view']),
    makeNode('d', 'Add', ['b', 'c']),
  );

test('only the last user overwrites a buffer, and it follows the other users', async () => {
  const { plan } = await runOnOneStream(makeSharedInputGraph());
  assert.deepEqual(listInPlaceLaunches(plan), ['c:0', 'd:0']);
  assert.ok(isReachable(plan, findKernel(plan, 'b'), findKernel(plan, 'c')));
});

test('a buffer that another stream uses, or that a body captures, is not overwritten', async () => {
  const source = makeSharedInputGraph();
  source.nodes.find(({ name }) => name === 'b').marks = { stream: 1 };
  assert.deepEqual(listInPlaceLaunches((await runOnOneStream(source)).plan), ['d:1']);
  const makeBranch = (op) =>
    makeGraph(
      [],
      [makeNode(`${op}1`, op, ['a']), makeNode(`${op}2`, op, [`${op}1`]), makeNode(`${op}3`, op, [`${op}2`])],
      [`${op}3`],
    );
  const branching = makeOutputGraph(
    makeScalar('flag', 1, 'bool'),
    makeNode('a', 'Relu', ['x']),
    makeIfNode('chosen', 'flag', makeBranch('Sin'), makeBranch('Cos')),
  );
  assert.deepEqual(listInPlaceLaunches((await runOnOneStream(branching)).plan).sort(), ['Cos2:0', 'Sin2:0']);
});

test('check-plan rejects an in-place launch that is undeclared, shifted, or not the last user', async () => {
  const planned = await lowerGraph(makeSharedInputGraph());
  const getKernel = (name, kernel) => findKernel(planned.plan, name, kernel);
  await assertBrokenPlan(
    planned,
    /in place: "c\/Launch" can run before "b\/Launch", which uses "a"/,
    makeDropEdgeStep(getKernel('b'), getKernel('c')),
  );
  const separate = await lowerGraph(makeSharedInputGraph(), { in_place: false, reorder: false });
  await assertBrokenPlan(
    separate,
    /use after free: "c\/Alloc" can reuse the memory of "a\/Alloc"/,
    makeAnnotateStep(findKernel(separate.plan, 'c', 'Alloc'), {
      offset: findKernel(separate.plan, 'a', 'Alloc').offset,
    }),
  );
  await assertBrokenPlan(
    planned,
    /in place: input 0 and the output of "c\/Launch" are not two buffers .* same offset/,
    makeAnnotateStep(getKernel('c', 'Alloc'), { offset: getKernel('a', 'Alloc').offset + 4 }),
  );
  await assertBrokenPlan(
    planned,
    /in place: "c\/Launch" is not a launch with one output and input 1/,
    makeAnnotateStep(getKernel('c'), { in_place: 1 }),
  );
  await assertBrokenPlan(
    planned,
    /in place: "b\/Launch" can run before "c\/Launch", which uses "a"/,
    makeAnnotateStep(getKernel('b'), { in_place: 0 }),
    makeAnnotateStep(getKernel('b', 'Alloc'), { offset: getKernel('a', 'Alloc').offset }),
  );
});

test('check-plan rejects an in-place launch of an unsafe operator, or over a broadcast input', async () => {
  const planned = await lowerGraph(
    makeOutputGraph(
      makeNode('mean', 'ReduceMean', ['x']),
      makeNode('centred', 'Sub', ['x', 'mean']),
      makeNode('transposed', 'Transpose', ['centred']),
    ),
  );
  const makeOverwriteSteps = (output, input, index) => [
    makeAnnotateStep(findKernel(planned.plan, output), { in_place: index }),
    makeAnnotateStep(findKernel(planned.plan, input, 'Alloc'), {
      offset: findKernel(planned.plan, output, 'Alloc').offset,
      bytes: 256,
    }),
  ];
  await assertBrokenPlan(
    planned,
    /overwrites input 0, which operator "Transpose" does not allow/,
    ...makeOverwriteSteps('transposed', 'centred', 0),
  );
  await assertBrokenPlan(
    planned,
    /overwrites input 1, which lacks the static element count and dtype/,
    ...makeOverwriteSteps('centred', 'mean', 1),
  );
});

// Each branch expands the input and reduces it again. All expansions are listed first.
function makeBreadthFirstGraph(branchCount, overrides) {
  const indexes = [...Array(branchCount).keys()];
  return makeOutputGraph(
    ...indexes.map((i) => makeNode(`large${i}`, 'Elu', ['x'], { alpha: i + 0.5 }, overrides)),
    ...indexes.map((i) => makeNode(`small${i}`, 'ReduceMean', [`large${i}`])),
    makeNode(
      'sum',
      'Sum',
      indexes.map((i) => `small${i}`),
    ),
  );
}

test('launches are reordered for a lower peak, unless reorder=false or the scope has several streams', async () => {
  const { plan, reports } = await runOnOneStream(makeBreadthFirstGraph(3));
  assert.equal(listLaunchedNodes(plan).join(' '), 'large0 small0 large1 small1 large2 small2 sum y');
  assert.deepEqual([reports.lower.stats.peak_live_bytes, reports.lower.stats.reordered_scopes], [256 + 3 * 4, 1]);
  assert.equal((await lowerGraph(makeBreadthFirstGraph(200))).stats.peak_live_bytes, 256 + 200 * 4);
  for (const { stats } of [
    await lowerGraph(makeBreadthFirstGraph(3), { reorder: false }),
    await lowerGraph(makeBreadthFirstGraph(3, { marks: { stream: 1 } })),
  ])
    assert.deepEqual([stats.peak_live_bytes, stats.reordered_scopes], [3 * 256 + 4, 0]);
});

test('operators with side effects keep their relative order', async () => {
  const nodes = [
    makeSizedNode('large0', [], 640),
    makeSizedNode('large1', [], 640),
    makeSizedNode('small0', ['large0'], 1),
    makeSizedNode('small1', ['large1'], 1),
  ];
  const { plan } = await lowerGraph(makeGraph([x], nodes, ['small0', 'small1']));
  assert.deepEqual(
    listLaunchedNodes(plan),
    nodes.map(({ name }) => name),
  );
});

test('check-plan rejects a reordered plan that does not enforce its order', async () => {
  const planned = await lowerGraph(makeBreadthFirstGraph(2));
  await assertBrokenPlan(
    planned,
    /use after free: "large1\/Alloc" can reuse the memory of "large0\/Alloc"/,
    makeDropEdgeStep(findKernel(planned.plan, 'large0', 'Free'), findKernel(planned.plan, 'large1', 'Alloc')),
  );
});

// Returns the lowest peak over all topological orders of `tasks`, the last of which writes the graph output.
function computeOptimalPeak(tasks) {
  const peaks = new Map([[0, 0]]);
  for (const [finished, peak] of peaks) {
    const isFinished = (index) => finished & (1 << index);
    const isLive = (index) =>
      isFinished(index) && tasks.some(({ inputs }, i) => !isFinished(i) && inputs.includes(index));
    const liveBytes = tasks.reduce((sum, { bytes }, index) => sum + (isLive(index) ? bytes : 0), 0);
    for (const [index, { inputs, bytes }] of tasks.entries()) {
      if (isFinished(index) || !inputs.every(isFinished)) continue;
      const next = finished | (1 << index);
      peaks.set(next, Math.min(peaks.get(next) ?? Infinity, Math.max(peak, liveBytes + bytes)));
    }
  }
  return peaks.get(2 ** tasks.length - 1);
}

test('the order of a small random graph has the lowest possible peak', async () => {
  for (const seed of listSeeds(12)) {
    const random = new Random(seed);
    const tasks = Array.from({ length: 10 }, (_, i) => ({
      inputs: i > 2 ? [random.nextInteger(0, i - 1), random.nextInteger(0, i - 1)] : [],
      bytes: 64 * random.nextInteger(1, 30),
    }));
    tasks.push({ inputs: [...tasks.keys()].filter((i) => !tasks.some(({ inputs }) => inputs.includes(i))), bytes: 0 });
    // Einsum has no side effects, and takes the size of its last input whatever the other sizes are.
    const nodes = tasks.flatMap(({ inputs, bytes }, i) => [
      makeWeights(`w${i}`, [bytes / 4 || 1]),
      makeNode(`t${i}`, 'Einsum', ['scale', ...inputs.map((input) => `t${input}`), `w${i}`], {
        equation: `a,${inputs.map((_, k) => `${'bcdefghijkl'[k]},`).join('')}z->z`,
      }),
    ]);
    const { stats } = await lowerGraph(makeGraph([makeTensor('scale', [1])], nodes, [nodes.at(-1).name]));
    assert.equal(stats.peak_live_bytes, computeOptimalPeak(tasks), `seed ${seed}`);
  }
});

test('capacity finds a packing without gaps, and always the same one, unless search_steps is too low', async () => {
  const capacity = 64 * 4096;
  const errors = [];
  for (const seed of listSeeds(2)) {
    const buffers = createPerfectPacking(new Random(seed), 150, capacity);
    // The search places a tiny buffer separately.
    const source = makeAllocationGraph([...buffers, { begin: 0, end: 256, bytes: 4 }]);
    const params = { capacity: capacity + 64 };
    const [first, second] = [await lowerGraph(source, params), await lowerGraph(source, params)];
    assert.ok(first.stats.arena_bytes <= params.capacity, `seed ${seed}`);
    assert.deepEqual(first.plan.buffers, second.plan.buffers);
    const passes = [makeLowerPass({ ...params, search_steps: 0 })];
    const { status, bytes } = await server.sendRequest(
      'POST',
      `/v1/graphs/${await server.submitGraph(source)}/passes`,
      { passes },
    );
    if (status !== 200) errors.push(JSON.parse(bytes).detail);
  }
  assert.match(errors.join(), /the search used up "search_steps"/);
});

test('capacity covers the regions of all streams', async () => {
  const [first, second] = [0, 1].map((stream) =>
    makeAllocationGraph(createPerfectPacking(new Random(stream + 1), 40, 8192), { prefix: `s${stream}.`, stream }),
  );
  const source = { ...second, nodes: [...first.nodes.slice(0, -1), ...second.nodes] };
  assert.equal((await lowerGraph(source, { capacity: 16384 })).stats.arena_bytes, 16384);
  await assertPassError(
    server,
    await server.submitGraph(source),
    /16384 bytes are live at the peak of the streams/,
    makeLowerPass({ capacity: 16383 }),
  );
});

test('a capacity below the peak fails, and lists each buffer that is live there', async () => {
  const buffers = [...Array(9).keys()].map((i) => ({ begin: i, end: 20, bytes: 64 * (i + 1) }));
  const name = await server.submitGraph(makeAllocationGraph([...buffers, { begin: 30, end: 31, bytes: 1000 }]));
  const passes = [makeLowerPass({ capacity: 2000 })];
  await assertPassError(
    server,
    name,
    /needs 2880 bytes, but "capacity" is 2000; 2880 bytes are live at the peak: "b8" \(576\), .* and 3 more$/,
    ...passes,
  );
  const { nodes } = JSON.parse((await server.sendRequest('POST', `/v1/graphs/${name}/passes`, { passes })).bytes);
  assert.deepEqual(
    nodes.map((node) => node.name),
    buffers.map((_, i) => `b${8 - i}`),
  );
  assert.equal(nodes[0].reason, 'buffer "b8" of 576 bytes is live at the peak');
});

test('the error for a capacity names buffers in bodies, and the result of an in-place launch', async () => {
  const makeBranch = (op) =>
    makeGraph([], [makeNode(`${op}1`, op, ['b']), makeNode(`${op}2`, op, [`${op}1`])], [`${op}2`]);
  const source = makeOutputGraph(
    makeScalar('flag', 1, 'bool'),
    makeNode('a', 'Relu', ['x']),
    makeNode('b', 'Exp', ['a']),
    makeIfNode('chosen', 'flag', makeBranch('Sin'), makeBranch('Cos')),
  );
  await assertPassError(
    server,
    await server.submitGraph(source),
    /512 bytes are live at the peak: "b" \(256\), "(Sin|Cos)1" \(256\)$/,
    makeLowerPass({ capacity: 511 }),
  );
  assert.equal((await lowerGraph(source, { capacity: 512 })).stats.arena_bytes, 512);
});

test('a capacity that only the alignment exceeds fails', async () => {
  const source = makeAllocationGraph([0, 1].map((begin) => ({ begin, end: 2, bytes: 10 })));
  await assertPassError(
    server,
    await server.submitGraph(source),
    /needs 74 bytes, .* found no aligned offsets that fit; 20 bytes/,
    makeLowerPass({ capacity: 73 }),
  );
  assert.equal((await lowerGraph(source, { capacity: 20, alignment: 1 })).stats.arena_bytes, 20);
});

test('check-plan rejects a buffer that ends beyond the capacity', async () => {
  const planned = await lowerGraph(makeOutputGraph(makeNode('a', 'Relu', ['x'])), { capacity: 300 });
  await assertBrokenPlan(
    planned,
    /capacity: "a\/Alloc" ends at byte 320 of the arena, whose capacity is 300/,
    makeAnnotateStep(findKernel(planned.plan, 'a', 'Alloc'), { offset: 64 }),
  );
});
