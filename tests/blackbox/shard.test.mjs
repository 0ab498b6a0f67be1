// shard and merge-ranks: axis selection, the resulting graph, nested scopes, and errors.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import {
  makeConstant,
  makeGraph,
  makeIfNode,
  makeInt64Vector,
  makeNode,
  makeScalar,
  makeTensor,
  makeWeights,
} from '../support/graphs.mjs';
import { decodeModel } from '../support/onnx.mjs';
import { assertSameBehaviour, createFeed, ort, runModel } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';
import { assertShardedOutputs, listCollectives, makeShardPass } from '../support/sharding.mjs';

const server = startSharedServer();
const makeReluGraph = (shape, overrides) =>
  makeGraph([{ ...makeTensor('x', shape), ...overrides }], [makeNode('y', 'Relu', ['x'])], ['y']);
const makeConvNode = (name, x, attrs) => makeNode(name, 'Conv', [x, 'w'], { pads: [1, 1, 1, 1], ...attrs });
const filters = makeWeights('w', [2, 2, 3, 3]);
const makeConvNetwork = (shape, ...head) =>
  makeGraph(
    [makeTensor('x', shape)],
    [
      ...(head.length ? head : [makeNode('image', 'Identity', ['x'])]),
      filters,
      makeConvNode('a', 'image'),
      makeConvNode('b', 'a', { strides: [2, 2] }),
      makeNode('y', 'GlobalAveragePool', ['b']),
    ],
    ['y'],
  );
const getShardStats = async (source, params) =>
  (await server.runPasses(await server.submitGraph(source), makeShardPass(params))).passes[0].stats;
const getShardedAxes = async (source, params) => (await getShardStats(source, params)).axes;
const assertShardError = async (status, detail, source, ...passes) =>
  server.assertError(status, detail, 'POST', `/v1/graphs/${await server.submitGraph(source)}/passes`, { passes });

test('a batch or a height is sharded over any device count, also if it is not divisible', async () => {
  for (const devices of [2, 3, 4, 8]) {
    await assertShardedOutputs(
      server,
      makeConvNetwork([11, 2, 5, 5]),
      { devices, cut: 'N' },
      { expectedCollectives: 'AllGather' },
    );
    const expectedCollectives = 'AllReduce HaloExchange';
    await assertShardedOutputs(
      server,
      makeConvNetwork([1, 2, 19, 5]),
      { devices, cut: 'H' },
      { expectedCollectives: `${expectedCollectives} HaloExchange` },
    );
  }
});

test('a symbolic batch or height is sharded at run time', async () => {
  const sizes = [1, 4, 5, 17].map((size) => ({ batch: size, height: size }));
  for (const cut of ['N', 'H'])
    await assertShardedOutputs(server, makeConvNetwork(['batch', 2, 'height', 5]), { devices: 4, cut }, { sizes });
});

test('device d holds the rows from d*n/D on, under the name rank<d>', async () => {
  const name = await server.submitGraph(makeReluGraph([7, 1]));
  await server.runPasses(name, makeShardPass({ devices: 3 }), 'merge-ranks');
  const merged = JSON.parse(await server.exportGraph(name, 'json'));
  merged.outputs = [0, 1, 2].map((d) => `rank${d}/y/local`);
  const feed = createFeed(makeReluGraph([7, 1]));
  const [shards] = await runModel(await server.exportGraph(await server.submitGraph(merged)), feed);
  assert.deepEqual(
    Object.values(shards).map((shard) => shard.dims[0]),
    [2, 2, 3],
  );
  const model = decodeModel(await server.exportGraph(name));
  assert.deepEqual(
    model.graph.node.filter((item) => item.opType === 'Relu').map((item) => item.name),
    ['rank0/y', 'rank1/y', 'rank2/y'],
  );
  assert.deepEqual([model.graph.input.length, model.opsetImport.length], [1, 1]);
});

test('auto selects the batch if it is divisible or symbolic, else the height', async () => {
  const getShardingSummary = async (source) => (await getShardStats(source, { devices: 2 })).cut;
  assert.equal(await getShardingSummary(makeConvNetwork([4, 2, 8, 8])), 'N');
  assert.equal(await getShardingSummary(makeConvNetwork(['n', 2, 8, 8])), 'N');
  assert.equal(await getShardingSummary(makeConvNetwork([3, 2, 8, 8])), 'H');
  assert.equal(await getShardingSummary(makeReluGraph([3, 2])), 'N');
});

test('a layout determines the sharded axis', async () => {
  const layouts = { NCHW: [0, 2], NHWC: [0, 1], CHWN: [3, 1], HWCN: [3, 0], NC1HWC0: [0, 2] };
  for (const [layout, [batch, height]] of Object.entries(layouts)) {
    const source = makeReluGraph([2, 3, 4, 5, 6].slice(0, layout === 'NC1HWC0' ? 5 : 4), { layout });
    for (const [cut, axis] of Object.entries({ N: batch, H: height }))
      assert.deepEqual((await assertShardedOutputs(server, source, { cut })).report.stats.axes, { x: axis });
  }
});

test('without a layout, operators and symbols determine the sharded axis', async () => {
  const nhwc = makeConvNetwork([1, 8, 5, 2], makeNode('image', 'Transpose', ['x'], { perm: [0, 3, 1, 2] }));
  assert.deepEqual((await assertShardedOutputs(server, nhwc, { cut: 'H' })).report.stats.axes, { x: 1 });
  assert.deepEqual(await getShardedAxes(makeReluGraph(['sequence', 'batch'])), { x: 1 });
  const recurrent = [
    makeWeights('w', [1, 2, 3]),
    makeWeights('r', [1, 2, 2]),
    makeNode('y', 'RNN', ['x', 'w', 'r'], { hidden_size: 2 }),
  ];
  assert.deepEqual(await getShardedAxes(makeGraph([makeTensor('x', [6, 4, 3])], recurrent, ['y'])), { x: 1 });
  const inputs = [makeTensor('x', ['s0', 3]), makeTensor('state', [2, 's0', 3]), makeTensor('bias', [3])];
  const sum = makeGraph(inputs, [makeNode('y', 'Sum', ['x', 'state', 'bias'])], ['y']);
  assert.deepEqual(await getShardedAxes(sum), { x: 0, state: 1 });
  assert.deepEqual(await getShardedAxes(sum, { axes: { x: null, bias: -1 } }), { state: 1, bias: 0 });
  const dense = makeGraph(
    [makeTensor('w', [4, 2]), makeTensor('x', [6, 4])],
    [makeNode('y', 'MatMul', ['x', 'w'])],
    ['y'],
  );
  assert.deepEqual(await getShardedAxes(dense), { x: 0 });
});

test('a tensor is gathered once, regardless of its consumer count', async () => {
  const consumers = ['a', 'b', 'c'].map((name) => makeNode(name, 'Softmax', ['y'], { axis: 0 }));
  const source = makeGraph(
    [makeTensor('x', [4, 2])],
    [makeNode('y', 'Relu', ['x']), ...consumers],
    ['a', 'b', 'c', 'y', 'x'],
  );
  await assertShardedOutputs(server, source, {}, { expectedCollectives: 'AllGather' });
});

test('a tensor with too few rows is gathered, and sharded again once it has enough rows', async () => {
  const nodes = [
    filters,
    makeConvNode('a', 'x'),
    makeConvNode('small', 'a', { strides: [4, 1] }),
    makeConstant('scales', [1, 1, 4, 1], [4]),
    makeNode('large', 'Resize', ['small', '', 'scales']),
    makeConvNode('y', 'large'),
  ];
  const { report } = await assertShardedOutputs(server, makeGraph([makeTensor('x', [1, 2, 8, 3])], nodes, ['y']), {
    devices: 4,
  });
  assert.deepEqual([report.notes.map((note) => note.name), report.stats.split_nodes], [['small'], 2]);
});

test('a convolution with a quantised result is sharded by its filters, so that the result is bit-exact', async () => {
  const nodes = [
    makeWeights('w', [8, 32, 3, 3]),
    makeScalar('step', 0.1),
    makeNode('r', 'Neg', ['x']),
    makeConvNode('c', 'r'),
    makeNode('y', 'Relu', ['c']),
    makeNode('q', 'QuantizeLinear', ['y', 'step']),
  ];
  const source = makeGraph([makeTensor('x', [1, 32, 10, 10])], nodes, ['y', 'q']);
  const { name, report } = await assertShardedOutputs(
    server,
    source,
    {},
    { expectedCollectives: 'AllGather AllGather AllGather' },
  );
  assert.equal(report.stats.flops_per_device * 2, report.stats.flops_total);
  const [[before], [after]] = await Promise.all(
    [1, 3].map(async (v) => runModel(await server.exportGraph(name, 'onnx', v), createFeed(source))),
  );
  assert.deepEqual(after.y.data, before.y.data);
  const loose = await server.submitGraph(source);
  await server.runPasses(loose, makeShardPass({ exact: false }));
  assert.equal(await listCollectives(server, loose), 'AllGather AllGather HaloExchange');
});

test('the graph records its deployment, its groups and its split axes', async () => {
  const name = await server.submitGraph({ ...makeConvNetwork([1, 2, 8, 8]), name: 'net' });
  await server.runPasses(name, makeShardPass({ device_type: 'G"PU' }));
  const records = await server.querySql(
    "SELECT r.value FROM scopes s, json_each(s.attrs, '$.attrs.deployment') r WHERE s.graph = ? AND s.id = 1",
    name,
  );
  const record = { device_type: 'G"PU', graph: 'net', device_id_input: 'device_id' };
  assert.deepEqual(
    records.map(([text]) => JSON.parse(text)),
    [0, 1].map((id) => ({ id, ...record, returns_result: id === 0 })),
  );
  const groups =
    "SELECT DISTINCT attrs ->> 'group', attrs ->> 'group_size' FROM nodes WHERE graph = ? AND domain != ''";
  assert.deepEqual(await server.querySql(groups, name), [['shard', 2]]);
  await server.runPasses(name, 'infer-shapes');
  const marks = `SELECT name, shape, info ->> '$.attrs.split_axis', info ->> '$.attrs.partial' FROM tensors
                 WHERE graph = ? AND name IN ('b', 'y/local', 'y') ORDER BY name`;
  assert.deepEqual(await server.querySql(marks, name), [
    ['b', '[1,2,2,4]', 2, null],
    ['y', '[1,2,1,1]', null, null],
    ['y/local', '[1,2,1,1]', null, 'mean'],
  ]);
});

test('stats count the FLOPs and the bytes', async () => {
  const dense = makeGraph(
    [makeTensor('x', [5, 4])],
    [makeWeights('w', [4, 3]), makeNode('y', 'MatMul', ['x', 'w'])],
    ['y'],
  );
  const stats = await getShardStats(dense, { devices: 3 });
  assert.deepEqual([stats.flops_total, stats.flops_per_device, stats.bytes_exchanged], [120, 48, 2 * 60]);
  // b needs one row of a from the first device, and the mean two floats from each.
  assert.equal((await getShardStats(makeConvNetwork([1, 2, 8, 8]))).bytes_exchanged, 3 * 64 - 2 * 64 + 2 * 8 + 2 * 64);
});

test('a sharded graph survives a JSON export, the clean-up passes and partitioning', async () => {
  const source = makeConvNetwork(['batch', 2, 'height', 5]);
  const name = await server.submitGraph(source);
  await server.runPasses(name, makeShardPass({ devices: 3, cut: 'H' }));
  const [exported, before] = [await server.exportGraph(name, 'json'), await listCollectives(server, name)];
  const copy = await server.submitGraph(exported);
  assert.deepEqual(await server.exportGraph(copy, 'json'), exported);
  await server.runPasses(copy, 'dce', 'cse', 'simplify', 'partition');
  assert.equal(await listCollectives(server, copy), before);
  await server.runPasses(copy, 'merge-ranks');
  await server.submitGraph(await server.exportGraph(copy, 'json'), name);
  await assertSameBehaviour(server, name, [createFeed(source, { height: 11 })]);
});

const makeMatMulNode = (name, x) => makeNode(name, 'MatMul', [x, 'w']);
const square = makeWeights('w', [3, 3]);
const sizes = [{ n: 2 }, { n: 7 }];

test('branches are sharded, and gather only where their shardings differ', async () => {
  const makeBranch = (...nodes) => makeGraph([], nodes, [nodes.at(-1).name]);
  const centred = makeBranch(makeNode('mean', 'ReduceMean', ['r']), makeNode('centred', 'Sub', ['r', 'mean']));
  const cases = {
    'AllGather AllReduce': centred,
    'AllGather AllGather': makeBranch(makeNode('s', 'Softmax', ['r'], { axis: 0 })),
  };
  for (const [expectedCollectives, other] of Object.entries(cases)) {
    const nodes = [
      square,
      makeNode('r', 'Neg', ['x']),
      makeIfNode('y', 'flag', makeBranch(makeMatMulNode('d', 'r')), other),
    ];
    const source = makeGraph([makeTensor('x', ['n', 3]), makeTensor('flag', [], 'bool')], nodes, ['y']);
    const feeds = [0, 1].map((flag) => {
      const feed = createFeed(source, { n: 7 });
      feed.flag.data[0] = flag;
      return feed;
    });
    await assertShardedOutputs(server, source, { devices: 3 }, { expectedCollectives, feeds });
  }
});

test('a loop with zero iterations stacks slices of the same sizes as before', async () => {
  const inputs = [makeTensor('i', [], 'int64'), makeTensor('go', [], 'bool')];
  const body = makeGraph(
    inputs,
    [makeNode('again', 'Identity', ['go']), makeNode('step', 'Abs', ['x'])],
    ['again', 'step'],
  );
  const loop = makeNode('y', 'Loop', ['turns', ''], {}, { graphs: { body } });
  await assertShardedOutputs(
    server,
    makeGraph([makeTensor('x', [5, 3])], [makeScalar('turns', 0, 'int64'), loop], ['y']),
    { devices: 2 },
  );
});

test('a loop keeps its state sharded, and runs its collectives in every iteration', async () => {
  const body = makeGraph(
    [makeTensor('i', [], 'int64'), makeTensor('go', [], 'bool'), makeTensor('h', ['n', 3]), makeTensor('total', [])],
    [
      makeMatMulNode('d', 'h'),
      makeNode('next', 'Add', ['d', 'x']),
      makeNode('sum', 'ReduceSum', ['next'], { keepdims: 0 }),
      makeNode('more', 'Add', ['total', 'sum']),
      makeNode('again', 'Identity', ['go']),
      makeNode('step', 'Tanh', ['next']),
    ],
    ['again', 'next', 'more', 'step'],
  );
  const nodes = [
    square,
    makeScalar('turns', 3, 'int64'),
    makeScalar('zero', 0),
    makeNode('shape', 'Shape', ['x']),
    makeNode('zeros', 'ConstantOfShape', ['shape']),
    makeNode('loop', 'Loop', ['turns', '', 'zeros', 'zero'], {}, { outputs: ['last', 't', 'steps'], graphs: { body } }),
  ];
  const source = makeGraph([makeTensor('x', ['n', 3])], nodes, ['last', 't', 'steps']);
  const { name } = await assertShardedOutputs(
    server,
    source,
    { devices: 3 },
    { expectedCollectives: 'AllGather AllGather AllReduce', sizes },
  );
  const inside = "SELECT op FROM nodes_at WHERE graph = ? AND version = 2 AND scope > 1 AND domain != ''";
  assert.deepEqual(await server.querySql(inside, name), [['AllReduce']]);
});

test('a Scan propagates the sharding of the batch axis, but not of its scan axis', async () => {
  const body = makeGraph(
    [makeTensor('h', [null, 3]), makeTensor('row', [null, 3])],
    [
      makeNode('top', 'ReduceMean', ['row']),
      makeNode('next', 'Sum', ['h', 'row', 'top']),
      makeMatMulNode('out', 'next'),
    ],
    ['next', 'out'],
  );
  const attrs = { num_scan_inputs: 1, scan_input_axes: [1], scan_output_axes: [1] };
  const scan = makeNode('scan', 'Scan', ['start', 'r'], attrs, { outputs: ['last', 'y'], graphs: { body } });
  const inputs = [makeTensor('x', ['n', 4, 3]), makeTensor('start', ['n', 3])];
  const source = makeGraph(inputs, [square, makeNode('r', 'Neg', ['x']), scan], ['last', 'y']);
  await assertShardedOutputs(
    server,
    source,
    { devices: 3 },
    { expectedCollectives: 'AllGather AllGather AllReduce', sizes },
  );
  await assertShardedOutputs(server, source, { devices: 3, axes: { x: 1, start: null } }, { sizes });
});

// ONNX has neither operator, so the test checks how their ports are replicated.
test('Case and While are sharded inside', async () => {
  const centred = [makeNode('mean', 'ReduceMean', ['a']), makeNode('b', 'Sub', ['a', 'mean'])];
  const makeFunctionBody = (nodes) => makeGraph([makeTensor('a', [4, 3])], nodes, [nodes.at(-1).name]);
  const cond = makeFunctionBody([makeNode('top', 'ReduceL1', ['a']), makeNode('go', 'Cast', ['top'], { to: 9 })]);
  const nodes = [
    makeNode('r', 'Neg', ['x']),
    makeNode(
      'case',
      'Case',
      ['i', 'r'],
      {},
      { graphs: { first: makeFunctionBody(centred), second: makeFunctionBody([makeNode('c', 'Abs', ['a'])]) } },
    ),
    makeNode('y', 'While', ['case'], {}, { graphs: { cond, body: makeFunctionBody([makeNode('d', 'Tanh', ['a'])]) } }),
  ];
  const name = await server.submitGraph(
    makeGraph([makeTensor('x', [4, 3]), makeTensor('i', [], 'int32')], nodes, ['y']),
  );
  await server.runPasses(name, 'shard');
  assert.equal(await listCollectives(server, name), 'AllGather AllReduce AllReduce');
  await server.runPasses(name, 'merge-ranks');
  const owners = JSON.parse(await server.exportGraph(name, 'json')).nodes.filter((item) => item.graphs);
  const countPorts = (item) => [item.inputs.length, item.outputs.length];
  assert.deepEqual(
    owners.map((item) => [item, ...Object.values(item.graphs)].map(countPorts).join(' ')),
    ['3,2 2,2 2,2', '2,2 2,2 2,1'],
  );
});

test('each call of a function is sharded for its own operands', async () => {
  const f = { ...makeGraph(['a'], [makeNode('b', 'Softmax', ['a'], { axis: 1 })], ['b']), name: 'f', domain: 'local' };
  const makeCallNode = (name, x) => makeNode(name, 'f', [x], {}, { domain: 'local' });
  const nodes = [makeCallNode('rows', 'x'), makeNode('t', 'Transpose', ['rows']), makeCallNode('y', 't')];
  const source = makeGraph([makeTensor('x', ['n', 3])], nodes, ['y'], { functions: [f] });
  const { report } = await assertShardedOutputs(server, source, {}, { expectedCollectives: 'AllGather', sizes });
  assert.equal(report.stats.split_nodes, 2);
});

test('partitions are kept, and are sharded inside', async () => {
  const source = makeConvNetwork(['batch', 2, 'height', 5]);
  const name = await server.submitGraph(source);
  await server.runPasses(name, { name: 'partition', params: { limits: { nodes: 2 } } }, makeShardPass({ cut: 'H' }));
  assert.equal(await listCollectives(server, name), 'AllReduce HaloExchange HaloExchange');
  assert.match(await server.listOperators(name), /PartitionedCall PartitionedCall/);
  await server.runPasses(name, 'merge-ranks');
  await assertSameBehaviour(server, name, [createFeed(source, { height: 9 })]);
});

test('control edges are kept on every device', async () => {
  const nodes = [makeNode('a', 'Relu', ['x']), makeNode('wait', 'NoOp', [], {}, { outputs: [], after: ['a'] })];
  const source = makeGraph(
    [makeTensor('x', [4])],
    [...nodes, makeNode('b', 'Neg', ['x'], {}, { after: ['wait'] })],
    ['a', 'b'],
  );
  const { name } = await assertShardedOutputs(server, source, {});
  const edges = `SELECT s.name || ' ' || d.name FROM edges e JOIN nodes s ON (s.graph, s.id) = (e.graph, e.src)
                 JOIN nodes d ON (d.graph, d.id) = (e.graph, e.dst) WHERE e.graph = ? AND kind = 'control' ORDER BY 1`;
  assert.deepEqual(
    (await server.querySql(edges, name)).flat(),
    [0, 1].flatMap((d) => [`rank${d}/a rank${d}/wait`, `rank${d}/wait rank${d}/b`]),
  );
});

test('all devices use the same random numbers', async () => {
  const nodes = [makeNode('noise', 'RandomUniform', [], { shape: [1, 3] }), makeNode('y', 'Add', ['x', 'noise'])];
  const source = makeGraph([makeTensor('x', [4, 3])], nodes, ['y']);
  const name = await server.submitGraph(source);
  await server.runPasses(name, 'shard', 'merge-ranks');
  const feed = createFeed(source);
  feed.x.data.fill(0);
  const [{ y }] = await runModel(await server.exportGraph(name), feed);
  assert.deepEqual(y.data.slice(0, 3), y.data.slice(9));
});

test('a graph below opset 10 is converted to opset 10', async () => {
  const nodes = [
    filters,
    makeNode('crop', 'Slice', ['x'], { starts: [1], ends: [100], axes: [2] }),
    makeNode('up', 'Upsample', ['crop'], { scales: [1, 1, 2, 2] }),
    makeConvNode('c', 'up'),
    makeNode('top', 'TopK', ['c'], { k: 2 }, { outputs: ['y', 'at'] }),
  ];
  const source = makeGraph([makeTensor('x', [1, 2, 'height', 3])], nodes, ['y'], { opset: 8 });
  const { report } = await assertShardedOutputs(
    server,
    source,
    { devices: 3 },
    { sizes: [{ height: 3 }, { height: 8 }] },
  );
  assert.equal(report.stats.opset_raised_to, 10);
});

test('invalid requests name their cause and change nothing', async () => {
  await assertShardError(400, /"devices".*from 2 to 4096, not 1/, makeReluGraph([4]), makeShardPass({ devices: 1 }));
  await assertShardError(400, /"cut".*unknown value "W"/, makeReluGraph([4]), makeShardPass({ cut: 'W' }));
  await assertShardError(
    422,
    /"x" has the size 3 on axis 0.*across 4 devices/,
    makeReluGraph([3, 8]),
    makeShardPass({ devices: 4, cut: 'N' }),
  );
  await assertShardError(422, /"x" has the size 1 on axis 0/, makeReluGraph([1, 8]), 'shard');
  await assertShardError(
    422,
    /"x" has the size 3 on axis 2/,
    makeConvNetwork([1, 2, 3, 8]),
    makeShardPass({ devices: 4, cut: 'H' }),
  );
  await assertShardError(400, /"axes".*unknown input "z"/, makeReluGraph([4]), makeShardPass({ axes: { z: 0 } }));
  await assertShardError(
    400,
    /"x".*axis 1 is out of range for rank 1/,
    makeReluGraph([4]),
    makeShardPass({ axes: { x: 1 } }),
  );
  await assertShardError(400, /"x".*an integer or null/, makeReluGraph([4]), makeShardPass({ axes: { x: 'N' } }));
  await assertShardError(
    422,
    /the graph cannot be sharded: no input has a height/,
    makeReluGraph([4, 4]),
    makeShardPass({ cut: 'H' }),
  );
  await assertShardError(
    422,
    /the graph cannot be sharded: no input has a batch/,
    makeReluGraph([4]),
    makeShardPass({ axes: { x: null } }),
  );
  const unshardable = makeGraph(
    [makeTensor('x', [4])],
    [makeInt64Vector('k', [1]), makeNode('y', 'Mystery', ['x', 'k'])],
    ['y'],
  );
  await assertShardError(422, /the graph cannot be sharded: no operator/, unshardable, 'shard');
  await assertShardError(422, /opset 6, and only 7 to/, { ...makeReluGraph([4]), opset: 6 }, 'shard');
  await assertShardError(422, /sharded already/, makeReluGraph([4]), 'shard', 'shard');
  await assertShardError(422, /not sharded/, makeReluGraph([4]), 'merge-ranks');
  await assertShardError(422, /not sharded/, makeReluGraph([4]), 'shard', 'merge-ranks', 'merge-ranks');
});

test('a sharded graph is also detected by its collectives, which must be consistent with it', async () => {
  const name = await server.submitGraph(makeReluGraph([4]));
  await server.runPasses(name, 'shard');
  await assertShardError(422, /sharded already/, await server.exportGraph(name), 'shard');
  const altered = String(await server.exportGraph(name, 'json')).replace(/"group_size": ?2/, '"group_size":3');
  await assertShardError(
    400,
    /AllGather.*the group has 3 devices, but the graph is sharded for 2/,
    altered,
    'merge-ranks',
  );
});

test('a partial sum is combined before a factor that may make it infinite', async () => {
  const feeds = [{ x: new ort.Tensor(Float32Array.of(3, -1), [2]), k: new ort.Tensor(Float32Array.of(0), []) }];
  for (const factor of ['k', 'zero']) {
    const nodes = [makeScalar('zero', 0), makeNode('sum', 'ReduceSum', ['x']), makeNode('y', 'Div', ['sum', factor])];
    await assertShardedOutputs(
      server,
      makeGraph([makeTensor('x', [2]), makeTensor('k', [])], nodes, ['y']),
      {},
      { feeds },
    );
  }
});
