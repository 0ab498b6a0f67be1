// How lower converts operators, constants, outputs, control edges and calls, and where it places tensors.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import {
  makeGraph,
  makeInt64Vector,
  makeLiteral,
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
  makeDiamondGraph,
  makeEditPass,
  Planner,
} from '../support/plans.mjs';
import { createFeed, ort } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const planner = new Planner(server);
const [x, rows] = [makeTensor('x', [2, 4]), makeTensor('x', ['n', 4])];
const single = { streams: 0 };
const listLaunchedNodes = (plan, stage) =>
  findKernels(plan, 'Launch', stage)
    .map((kernel) => kernel.node)
    .join(' ');
const listNodeKernels = (plan, name, stage = 'main') =>
  plan.kernels
    .filter((kernel) => kernel.node === name && kernel.stage === stage)
    .map(({ kernel }) => kernel)
    .join(' ');
const makeChain = (input, ...nodes) => makeGraph([input], [...nodes, makeNode('y', 'Neg', [nodes.at(-1).name])], ['y']);

test('the root holds Init, Main and DeInit, and an operator becomes five kernels and a Free', async () => {
  const source = makeChain(rows, makeNode('a', 'Concat', ['x', 'x'], { axis: 0 }));
  const { name, plan, reports } = await planner.assertPlanOutputs(source, {
    ...single,
    feeds: [1, 5].map((n) => createFeed(source, { n })),
  });
  const root = await server.querySql('SELECT op FROM nodes WHERE graph = ? AND scope = 1 ORDER BY id', name);
  assert.equal(root.join(' '), 'Data NetOutput Init Main DeInit');
  assert.equal(listNodeKernels(plan, 'a'), 'InferShape Tiling CalcSize Alloc Launch Free');
  assert.deepEqual(plan.feeds.map(({ stage, name: feed }) => `${stage} ${feed}`).sort(), [
    'init model_description',
    'init session',
    'init weights',
    'main allocator',
    'main events',
    'main notifies',
    'main streams',
  ]);
  const loadTime = plan.feeds.filter(({ stage }) => stage === 'init').map(({ slot }) => slot);
  assert.ok(
    plan.kernels.every(({ stage, operands }) => stage === 'init' || !operands.some((slot) => loadTime.includes(slot))),
  );
  assert.match(reports.lower.notes[0].reason, /not static.*set-shape/);
  assert.equal(reports.lower.stats.dynamic_buffers, 1);
});

test('kernels that depend only on constants or static shapes move to Init, and DeInit releases their results', async () => {
  const nodes = [makeWeights('w', [4, 4]), makeNode('t', 'Transpose', ['w']), makeNode('a', 'MatMul', ['x', 't'])];
  const { plan, reports } = await planner.assertPlanOutputs(makeChain(x, ...nodes), single);
  assert.deepEqual([listLaunchedNodes(plan, 'init'), listLaunchedNodes(plan)], ['t', 'a y']);
  assert.equal(listNodeKernels(plan, 'a'), 'Alloc Launch Free');
  assert.match(listNodeKernels(plan, 'a', 'init'), /Tiling/);
  assert.deepEqual([findKernel(plan, 'w', 'Free').stage, findKernel(plan, 't', 'Free').stage], ['init', 'deinit']);
  assert.equal(reports.lower.stats.weight_bytes, 64);
});

test('random operators are neither moved nor merged, duplicates are merged, and dead operators are removed', async () => {
  const makeRandomNormalNode = (name) => makeNode(name, 'RandomNormal', [], { shape: [2, 4] });
  const nodes = [
    makeRandomNormalNode('r1'),
    makeRandomNormalNode('r2'),
    makeNode('a', 'Relu', ['x']),
    makeNode('b', 'Relu', ['x']),
    makeNode('dead', 'Exp', ['a']),
  ];
  const { name, plan } = await planner.createPlan(
    makeChain(x, ...nodes, makeNode('s', 'Sum', ['r1', 'r2', 'a', 'b'])),
    single,
  );
  assert.equal(listLaunchedNodes(plan), 'a r1 r2 s y');
  const origins = await server.querySql(
    `SELECT n.name FROM origins o JOIN nodes_at n ON n.graph = o.graph AND n.version = 1 AND n.id = o.from_node
     WHERE o.graph = ? AND o.node = ? ORDER BY 1`,
    name,
    findKernel(plan, 'a').id,
  );
  assert.equal(origins.join(' '), 'a b');
});

test('a view forwards the address of its input', async () => {
  const { plan } = await planner.assertPlanOutputs(
    makeChain(rows, makeNode('a', 'Relu', ['x']), makeInt64Vector('s', [-1]), makeNode('v', 'Reshape', ['a', 's'])),
    single,
  );
  assert.equal(listLaunchedNodes(plan), 'a y');
  assert.ok(findKernel(plan, 'y').operands.includes(findKernel(plan, 'a', 'Alloc').results[0]));
  assert.ok(isReachable(plan, findKernel(plan, 'y'), findKernel(plan, 'a', 'Free')));
});

test("outputs are written directly into the caller's buffers, and copied only if no launch produces them", async () => {
  const nodes = [
    makeNode('a', 'Relu', ['x']),
    makeNode('b', 'Neg', ['a']),
    makeNode('same', 'Identity', ['a']),
    makeScalar('c', 3),
    makeNode('s', 'Shape', ['x']),
  ];
  const { plan } = await planner.assertPlanOutputs(makeGraph([rows], nodes, ['a', 'b', 'x', 'same', 'c', 's']), single);
  assert.deepEqual(findKernels(plan, 'Alloc'), []);
  assert.deepEqual(
    findKernels(plan, 'CopyD2D')
      .map((copy) => copy.node)
      .sort(),
    ['c', 'same', 'x'],
  );
  await planner.assertPlanOutputs(makeGraph([x], [], ['x']));
  await planner.createPlan(makeGraph([x], [makeNode('a', 'Relu', ['x'])], ['a', 'a']));
  await planner.createPlan(makeGraph([x], [], []));
});

test('an input whose values determine a shape is copied to the host once', async () => {
  const nodes = [
    makeNode('s', 'Abs', ['sizes']),
    makeNode('a', 'Expand', ['x', 's']),
    makeNode('b', 'ConstantOfShape', ['s']),
  ];
  const source = makeGraph(
    [x, makeTensor('sizes', [3], 'int64')],
    [...nodes, makeNode('y', 'NonZero', ['a'])],
    ['y', 'b'],
  );
  const feeds = [{ ...createFeed(source), sizes: new ort.Tensor('int64', [-3n, 2n, 4n], [3]) }];
  const { plan, reports } = await planner.assertPlanOutputs(source, { feeds });
  assert.match(reports.lower.notes[0].reason, /known only at run time/);
  assert.deepEqual(
    findKernels(plan, 'CopyD2H').map((copy) => copy.node),
    ['a', 'y'],
  );
  source.inputs[1].attrs = { placement: 'host' };
  assert.deepEqual(
    findKernels((await planner.assertPlanOutputs(source, { feeds })).plan, 'CopyD2H').map((copy) => copy.node),
    ['y'],
  );
});

test('shape arithmetic runs on the host, and its result is copied to the device once', async () => {
  const nodes = [
    makeNode('size', 'Size', ['x']),
    makeNode('twice', 'Add', ['size', 'size']),
    makeNode('a', 'Cast', ['twice'], { to: 1 }),
    makeNode('b', 'Cast', ['twice'], { to: 11 }),
  ];
  const { plan } = await planner.assertPlanOutputs(makeGraph([rows], nodes, ['a', 'b']));
  assert.deepEqual(
    [listLaunchedNodes(plan), findKernels(plan, 'CopyH2D').length, findKernels(plan, 'CopyD2H').length],
    ['a b', 1, 0],
  );
});

test("an input's default is in the plan", async () => {
  const source = makeGraph(
    [x, { ...makeTensor('b', [4]), default: makeLiteral([1, 2, 3, 4], [4]) }],
    [makeNode('y', 'Add', ['x', 'b'])],
    ['y'],
  );
  await planner.assertPlanOutputs(source, { feeds: [{ x: createFeed(source).x }], orders: 1 });
});

test('control edges are kept, also through nodes that lower to no kernel', async () => {
  const addControlDependencies = (entry, ...names) => ({ ...entry, after: names });
  const nodes = [
    makeNode('first', 'Relu', ['x']),
    addControlDependencies(makeNode('gap', 'NoOp', [], {}, { outputs: [] }), 'first'),
    addControlDependencies(makeNode('view', 'Identity', ['x']), 'gap'),
    makeNode('flat', 'Flatten', ['view']),
    makeNode('second', 'Neg', ['flat']),
    makeNode('again', 'Identity', ['second']),
    addControlDependencies(makeScalar('c', 2), 'again'),
    makeNode('third', 'Exp', ['c']),
    makeNode('free', 'Abs', ['x']),
  ];
  const source = makeGraph([x], nodes, ['third', 'free']);
  const model = makeGraph([x], [makeScalar('c', 2), ...nodes.slice(-2)], ['third', 'free']);
  for (const streams of [0, 3]) {
    const { launches } = await planner.assertPlanOutputs(source, { model, streams, orders: 20 });
    assert.ok(launches.every((order) => String(order.filter((name) => name !== 'free')) === 'first,second,third'));
    assert.ok(new Set(launches.map(String)).size > 1);
  }
});

test('the converter is chosen by "lowering", else by operator, else by engine', async () => {
  const makeCustomNode = (name, attrs) =>
    makeNode(name, 'Mystery', ['x'], attrs, { domain: 'acme', outputs: [makeTensor(name, [2, 4])] });
  const nodes = [
    makeCustomNode('a', { lowering: 'default', engine: 'host', gain: 2 }),
    makeCustomNode('b', { engine: 'host' }),
    makeCustomNode('c', { lowering: 'view' }),
    makeNode('d', 'Identity', ['x'], { lowering: 'default' }),
    makeNode('e', 'Flatten', ['x'], { engine: 'device' }),
    makeNode('f', 'Relu', ['x'], { engine: 'host' }),
    makeCustomNode('g', { engine: 'device', host_inputs: [0] }),
  ];
  const { plan } = await planner.createPlan(makeGraph([x], nodes, ['c', 'd', 'e', 'f']), single);
  assert.equal(listLaunchedNodes(plan), 'a d g');
  assert.deepEqual(
    findKernels(plan, 'HostCompute').map((kernel) => kernel.node),
    ['b', 'f'],
  );
  assert.deepEqual(findKernel(plan, 'a', 'LoadOperator').attrs, { gain: 2 });
  assert.ok(findKernel(plan, 'g', 'Tiling').operands.includes(findKernels(plan, 'CopyD2H')[0].results[0]));
  for (const [detail, attrs] of [
    [/node "m".*unknown lowering "defualt"; did you mean "default"/, { lowering: 'defualt' }],
    [/node "m".*unknown engine "quantum"/, { engine: 'quantum' }],
    [/node "m".*"lowering" must be a string/, { lowering: 1 }],
    [/node "m".*"host_inputs" must list/, { lowering: 'default', host_inputs: [1] }],
  ])
    await assertPassError(
      server,
      await server.submitGraph(makeGraph([x], [makeCustomNode('m', attrs)], ['m'])),
      detail,
      'lower',
    );
});

test('an unknown operator is one launch, and its inputs may determine a dynamic shape', async () => {
  const nodes = [makeNode('t', 'Tanh', ['x']), makeNode('y', 'Inverse', ['t'], {}, { domain: 'com.microsoft' })];
  const buildGraph = (size) => makeGraph([makeTensor('x', [3, 3])], nodes, [makeTensor('y', [size, size])]);
  const { plan } = await planner.assertPlanOutputs(buildGraph('n'), { ...single, orders: 1 });
  assert.equal(listLaunchedNodes(plan), 't y');
  assert.ok(findKernel(plan, 'y', 'InferShape').operands.includes(findKernels(plan, 'CopyD2H')[0].results[0]));

  const makeDeclaredNode = (output) => makeNode('m', 'Mystery', ['x'], {}, { domain: 'acme', outputs: [output] });
  const staticPlan = (
    await planner.createPlan(makeGraph([x], [makeDeclaredNode(makeTensor('m', [2, 4]))], ['m']), single)
  ).plan;
  assert.deepEqual([listLaunchedNodes(staticPlan), findKernels(staticPlan, 'CopyD2H').length], ['m', 0]);
  const sequence = { name: 'm', type: { kind: 'sequence', element: { dtype: 'float32' } } };
  const name = await server.submitGraph(makeGraph([x], [makeDeclaredNode(sequence)], ['m']));
  await assertPassError(server, name, /node "m" \(Mystery\): .* and output "m" is not a tensor/, 'lower');
});

test('inputs that share a symbol get buffers of their own sizes', async () => {
  const nodes = [makeNode('y', 'Relu', ['a']), makeNode('z', 'Neg', ['b'])];
  const source = makeGraph([makeTensor('a', ['n', 4]), makeTensor('b', ['n', 4])], nodes, ['y', 'z']);
  const feed = { ...createFeed(source, { n: 2 }), b: createFeed(source, { n: 5 }).b };
  await planner.assertPlanOutputs(source, { feeds: [feed], orders: 2 });
});

test("operators of ONNX's other domains use the default converter", async () => {
  const scaler = makeNode('s', 'Scaler', ['x'], { offset: [0.5], scale: [1.5] }, { domain: 'ai.onnx.ml' });
  await planner.assertPlanOutputs(makeGraph([x], [scaler], [makeTensor('s', ['n', 4])]), { orders: 1 });
});

test("an operator that is launched with its body gets the body's captures as inputs", async () => {
  const body = makeGraph([{ name: 'item' }], [makeNode('sum', 'Add', ['item', 'x'])], ['sum']);
  const nodes = [
    makeNode('items', 'SequenceConstruct', ['x']),
    makeNode('y', 'SequenceMap', ['items'], {}, { graphs: { body } }),
  ];
  const { inputs, graphs } = findKernel(
    (await planner.createPlan(makeGraph([x], nodes, ['y']))).plan,
    'y',
    'LoadOperator',
  );
  assert.equal(inputs, 2);
  assert.deepEqual(graphs[0].nodes.find(({ op }) => op === 'Data').attrs, { index: 1 });
});

test('a static partition is one launch, and a dynamic partition launches each member', async () => {
  const first = [{ name: 'partition', params: { unsupported: ['Tanh'] } }];
  const staticResult = await planner.assertPlanOutputs(makeDiamondGraph(), { first });
  assert.deepEqual(
    findKernels(staticResult.plan, 'Launch').map(({ op }) => op),
    ['PartitionedCall', 'Tanh', 'PartitionedCall'],
  );
  const dynamicResult = await planner.assertPlanOutputs(makeDiamondGraph(['n', 64]), { first });
  assert.equal(listLaunchedNodes(dynamicResult.plan).split(' ').sort().join(' '), 'long1 long2 long3 short sum top y');
  assert.ok(
    dynamicResult.reports.lower.notes.some(({ reason }) => /launched separately.*no static shape/.test(reason)),
  );
});

test('a fused graph launches each kernel, and an unfolded one a single kernel', async () => {
  const source = makeChain(rows, makeNode('a', 'Relu', ['x']), makeNode('b', 'Add', ['a', 'x']));
  for (const [first, count] of [
    [['fuse'], 3],
    [['fuse', 'unfold'], 1],
  ]) {
    const { plan } = await planner.assertPlanOutputs(source, { first, orders: 2 });
    assert.deepEqual(
      findKernels(plan, 'Launch').map(({ op }) => op),
      Array(count).fill('Kernel'),
    );
  }
});

test('functions are inlined, on the stream and with the events of their calls', async () => {
  const body = [makeNode('a', 'Relu', ['p']), makeNode('q', 'Mul', ['a', 'p'])];
  const functions = [makeGraph([{ name: 'p' }], body, ['q'], { name: 'F', domain: 'local' })];
  const makeCallNode = (name, input, stream) =>
    makeNode(name, 'F', [input], {}, { domain: 'local', marks: { stream } });
  const { name, plan } = await planner.assertPlanOutputs(
    makeGraph([x], [makeCallNode('f', 'x', 1), makeCallNode('g', 'f', 2)], ['g'], { functions }),
  );
  assert.deepEqual(
    findKernels(plan, 'Launch').map((kernel) => `${kernel.node} ${kernel.stream}`),
    ['f/a 1', 'f/q 1', 'g/a 2', 'g/q 2'],
  );
  assert.deepEqual([findKernel(plan, 'f/q', 'SendEvent').event, findKernel(plan, 'g/a', 'WaitEvent').event], [0, 0]);
  assert.deepEqual(await server.querySql('SELECT count(*) FROM scopes WHERE graph = ? AND owner IS NULL', name), [[1]]);
});

test("priorities follow the compute nodes' order", async () => {
  const { plan } = await planner.createPlan(makeDiamondGraph());
  const getPriority = (name, kernel) => findKernel(plan, name, kernel).priority;
  const order = ['top', 'short', 'long1', 'long2', 'long3', 'sum', 'y'].map((name) => getPriority(name));
  assert.ok(order.every((value, i) => !i || value > order[i - 1]));
  assert.deepEqual(
    [getPriority('sum', 'Alloc'), getPriority('sum', 'WaitEvent')],
    [getPriority('sum'), getPriority('sum')],
  );
  assert.deepEqual(
    [getPriority('long1', 'Free'), getPriority('short', 'SendEvent')],
    [getPriority('long2'), getPriority('short')],
  );
});

test('side streams are started before the first launch, so that they can overlap with it', async () => {
  const nodes = [makeNode('a', 'Relu', ['x']), makeNode('b', 'Exp', ['a']), makeNode('c', 'Neg', ['x'])];
  const { plan } = await planner.createPlan(makeGraph([x], nodes, ['b', 'c']));
  assert.ok(isReachable(plan, findKernel(plan, '@start-streams', 'SendEvent'), findKernel(plan, 'a')));
});

test('the arena reuses memory after a Free, and its size equals the peak of live bytes', async () => {
  const nodes = [0, 1, 2, 3, 4].map((i) => makeNode(`t${i}`, 'LogSoftmax', [i ? `t${i - 1}` : 'x']));
  const { plan, reports } = await planner.assertPlanOutputs(makeChain(makeTensor('x', [25]), ...nodes), {
    streams: 1,
    alignment: 64,
  });
  assert.deepEqual(
    plan.buffers.map(({ tensor: name, offset, bytes }) => `${name} ${offset} ${bytes}`),
    ['t0 0 100', 't1 128 100', 't2 0 100', 't3 128 100', 't4 0 100'],
  );
  assert.deepEqual(
    [plan.arena_bytes, reports.lower.stats.arena_bytes, reports.lower.stats.peak_live_bytes],
    [228, 228, 200],
  );
  assert.ok(findKernel(plan, 't0', 'Free').watchers.includes(findKernel(plan, 't2', 'Alloc').id));
});

test('the arena size stays near the peak for uneven sizes, and with thousands of simultaneously live tensors', async () => {
  const random = new Random(1);
  const inputs = Array.from({ length: 20 }, (_, i) => makeTensor(`x${i}`, [16 * random.nextInteger(1, 100)]));
  const uneven = [];
  for (let i = 0; i < 300; i++) {
    const earlier = i > 8 ? [`s${i - random.nextInteger(1, 8)}`] : [];
    uneven.push(
      makeNode(`s${i}`, 'Use', [random.pickItem(inputs).name, ...earlier], { lowering: 'default' }, { domain: 'acme' }),
    );
    uneven[i].outputs = [{ ...random.pickItem(inputs), name: `s${i}` }];
  }
  const wide = [0, 1, 2].flatMap((phase) => {
    const parts = Array.from({ length: 1500 }, (_, i) =>
      makeNode(`p${phase}.${i}`, 'Elu', [phase ? `sum${phase - 1}` : 'x0'], { alpha: i + 0.5 }),
    );
    return [
      ...parts,
      makeNode(
        `sum${phase}`,
        'Sum',
        parts.map(({ name }) => name),
      ),
    ];
  });
  for (const nodes of [uneven, wide]) {
    const { stats } = (await planner.createPlan(makeGraph(inputs, nodes, [nodes.at(-1).name]), single)).reports.lower;
    assert.ok(stats.arena_bytes <= 1.1 * stats.peak_live_bytes, JSON.stringify(stats));
  }
});

test('each kernel names its compute node or a task, and blame traces it to the submitted node', async () => {
  const source = makeDiamondGraph();
  const { name, plan } = await planner.createPlan(source, { first: ['fuse', 'unfold'] });
  const known = (await server.querySql('SELECT name FROM nodes_at WHERE graph = ? AND version = 4', name)).flat();
  assert.ok(plan.kernels.every((kernel) => known.includes(kernel.node) || kernel.node.startsWith('@')));
  const last = findKernels(plan, 'Launch').at(-1);
  const blame = JSON.stringify(await server.requestJson('GET', `/v1/graphs/${name}/blame?node=${last.id}`));
  assert.match(blame, /"name":"sum"/);
});

test('the error for passes in the wrong order names the required pass', async () => {
  const name = await server.submitGraph(makeDiamondGraph());
  const assertExportError = (format, detail) =>
    server.assertError(422, detail, 'GET', `/v1/graphs/${name}/export?format=${format}`);
  for (const pass of ['schedule', 'check-plan']) await assertPassError(server, name, /run "lower" first/, pass);
  for (const format of ['plan', 'trace']) await assertExportError(format, /run "lower" first/);
  await server.runPasses(name, 'lower');
  await assertPassError(server, name, /run "schedule" first/, 'check-plan');
  await assertExportError('plan', /run "schedule" first/);
  for (const pass of ['lower', 'assign-streams', 'simplify', 'dce', 'partition', 'inline', 'fuse'])
    await assertPassError(server, name, /execution graph; revert or fork to a version before "lower"/, pass);
  const addNonKernelNode = makeEditPass({ do: 'add', nodes: makeNode('stray', 'Relu', ['top/Alloc']) });
  await assertPassError(server, name, /"stray" \(Relu\): the node is not a kernel/, addNonKernelNode, 'schedule');
});

test('the error for an ONNX export of an execution graph names the last exportable version', async () => {
  const name = await server.submitGraph(makeDiamondGraph());
  const assertExportError = (graphName, detail, format = 'onnx') =>
    server.assertError(422, detail, 'GET', `/v1/graphs/${graphName}/export?format=${format}`);
  await server.runPasses(name, 'assign-streams', 'lower', 'schedule');
  for (const format of ['onnx', 'bundle', 'parts'])
    await assertExportError(name, /version 4 is an execution graph.*can be exported is 2$/, format);
  await server.exportGraph(name, 'onnx', 2);
  await server.requestJson('POST', `/v1/graphs/${name}/fork`, { version: 4, name: 'only-plan' });
  await assertExportError('only-plan', /no earlier version/);
  await server.requestJson('POST', `/v1/graphs/${name}/revert`, { version: 1 });
  await server.runPasses(name, 'lower');
  await server.requestJson('POST', `/v1/graphs/${name}/revert`, { version: 4 });
  await assertExportError(name, /version 7 .* is 5$/);
});

test('an execution graph is an ordinary version: it is deterministic, and round-trips through JSON', async () => {
  const [firstResult, secondResult] = [
    await planner.assertPlanOutputs(makeDiamondGraph(), { orders: 1 }),
    await planner.createPlan(makeDiamondGraph()),
  ];
  assert.deepEqual(firstResult.plan, secondResult.plan);
  assert.equal((await server.runPasses(firstResult.name, 'schedule', 'check-plan')).version, 4);
  const { nodes } = await server.requestJson('GET', `/v1/graphs/${firstResult.name}/diff?from=2&to=3`);
  assert.ok(nodes.added.some(({ op }) => op === 'Launch') && nodes.removed.some(({ op }) => op === 'MatMul'));
  for (const format of ['text', 'dot'])
    assert.match(String(await server.exportGraph(firstResult.name, format)), /Launch/);
  const copy = await server.submitGraph(await server.exportGraph(firstResult.name, 'json'));
  await server.runPasses(copy, 'check-plan');
  await planner.runPlanOrders(
    JSON.parse(await server.exportGraph(copy, 'plan')),
    [createFeed(makeDiamondGraph())],
    firstResult.expected,
    3,
  );
});
