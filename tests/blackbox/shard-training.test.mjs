// cut_info and gradients. Unknown operators are defined as functions only when a graph is run.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { makeGraph, makeInt64Vector, makeNode, makeScalar, makeTensor } from '../support/graphs.mjs';
import { assertSameOutputs, createFeed, runModel } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';
import { listCollectives, makeShardPass } from '../support/sharding.mjs';

const server = startSharedServer();
const DOMAIN = 'train';
const makeShardedPort = (name, cut_info, overrides) => ({
  name,
  ...overrides,
  attrs: { cut_info, ...overrides?.attrs },
});
const makeCustomNode = (name, op, inputs, outputs, attrs) =>
  makeNode(name, op, inputs, attrs, { domain: DOMAIN, outputs });
const makeFunction = (name, inputs, nodes, outputs) => ({ ...makeGraph(inputs, nodes, outputs), name, domain: DOMAIN });

const functions = [
  makeFunction(
    'Residual',
    ['x', 'w', 't'],
    [makeNode('p', 'MatMul', ['x', 'w']), makeNode('e', 'Sub', ['p', 't'])],
    ['e'],
  ),
  makeFunction(
    'MeanGradient',
    ['x', 'e'],
    [
      makeNode('each', 'Einsum', ['x', 'e'], { equation: 'bi,bj->bij' }),
      makeInt64Vector('batch', [0]),
      makeNode('g', 'ReduceMean', ['each', 'batch'], { keepdims: 0 }),
    ],
    ['g'],
  ),
  makeFunction(
    'ApplyMomentum',
    ['w', 'v', 'g'],
    [makeNode('m', 'Add', ['v', 'g']), makeNode('n', 'Sub', ['w', 'm'])],
    ['n'],
  ),
  makeFunction('HcomAllReduce', ['g'], [makeNode('s', 'Identity', ['g'])], ['s']),
];

async function runVersion(name, version, feeds) {
  const { opsets, opset, ...exported } = JSON.parse(await server.exportGraph(name, 'json', version));
  return runModel(await server.exportGraph(await server.submitGraph({ ...exported, functions })), ...feeds);
}

// One step of linear regression. `rest` computes the result from the gradient g.
function makeTrainingStep(batch, rest, { dtype = 'float32', attrs } = {}) {
  const inputs = [makeTensor('x', [batch, 3], dtype), makeTensor('t', [batch, 2], dtype)];
  const nodes = [
    makeCustomNode(
      'forward',
      'Residual',
      [makeShardedPort('x', [1, 0]), makeShardedPort('w', [0, 2]), makeShardedPort('t', [3, 0])],
      [makeShardedPort('e', [1, 0])],
    ),
    makeCustomNode(
      'backward',
      'MeanGradient',
      [makeShardedPort('x', [1, 0]), makeShardedPort('e', [1, 0])],
      [makeShardedPort('g', [0, 0], { dtype, attrs })],
    ),
    ...rest,
  ];
  const state = [makeTensor('w', [3, 2], dtype), makeTensor('v', [3, 2], dtype)];
  return makeGraph([...inputs, ...state], nodes, [makeTensor('result', [3, 2], dtype)]);
}
const makeApplyNode = (gradient) => makeCustomNode('apply', 'ApplyMomentum', ['w', 'v', gradient], ['result']);

async function assertSameStep(source, devices) {
  const name = await server.submitGraph(source);
  const [report] = (await server.runPasses(name, makeShardPass({ devices, cut: 'N' }))).passes;
  const expectedCollectives = await listCollectives(server, name);
  await server.runPasses(name, 'merge-ranks');
  const feeds = [2, 8, 11].map((n) => createFeed(source, { n }));
  const [expected, actual] = [await runVersion(name, 1, feeds), await runVersion(name, 3, feeds)];
  for (const [i, outputs] of actual.entries()) assertSameOutputs(outputs, expected[i]);
  return { name, report, expectedCollectives };
}

test('a sharded training step gives the same weight update as the full batch', async () => {
  for (const devices of [2, 3, 4, 8])
    for (const batch of [8, 11, 'n'])
      assert.equal(
        (await assertSameStep(makeTrainingStep(batch, [makeApplyNode('g')]), devices)).expectedCollectives,
        'AllReduce',
      );
});

test('a training step of standard operators gives the same update, and its mean needs no mark', async () => {
  const nodes = [
    ...functions[0].nodes,
    ...functions[1].nodes,
    makeNode('m', 'Add', ['v', 'g']),
    makeNode('result', 'Sub', ['w', 'm']),
  ];
  assert.equal((await assertSameStep({ ...makeTrainingStep('n', []), nodes }, 3)).expectedCollectives, 'AllReduce');
});

test('equal shards are summed and divided by the device count, in the dtype of the gradient', async () => {
  for (const dtype of ['float32', 'float64', 'int32']) {
    const name = await server.submitGraph(makeTrainingStep(8, [makeApplyNode('g')], { dtype }));
    await server.runPasses(name, makeShardPass({ devices: 4 }));
    const { nodes } = JSON.parse(await server.exportGraph(name, 'json'));
    const findProducer = (input) => nodes.find((item) => item.name === input);
    const [sum, count] = nodes.find((item) => item.op === 'Div').inputs.map(findProducer);
    assert.deepEqual([sum.op, sum.attrs.reduction, sum.inputs], ['AllReduce', 'sum', ['g']]);
    assert.deepEqual([count.attrs.value.dtype, count.attrs.value.values], [dtype, [4]]);
  }
});

test('a gradient is identified by its mark, or through the predecessors of the optimiser', async () => {
  const marked = makeTrainingStep(7, [makeNode('result', 'Neg', ['g'])], { attrs: { gradient: 1 } });
  assert.equal((await assertSameStep(marked, 3)).expectedCollectives, 'AllReduce');
  const clipped = makeTrainingStep(7, [makeNode('clipped', 'Tanh', ['g']), makeApplyNode('clipped')], {
    dtype: 'float64',
  });
  assert.equal((await assertSameStep(clipped, 3)).expectedCollectives, 'AllReduce');
});

test('an operator that reduces over the batch, and produces no gradient, gets replicated inputs', async () => {
  const { report, expectedCollectives } = await assertSameStep(
    makeTrainingStep(7, [makeNode('result', 'Neg', ['g'])]),
    3,
  );
  assert.deepEqual([expectedCollectives, report.notes.map((note) => note.name)], ['AllGather', ['backward']]);
});

test('an existing AllReduce is reused, with the new group factor', async () => {
  const attrs = { group: 'world', group_size: 4, reduction: 'sum' };
  const existing = makeCustomNode('sum', 'HcomAllReduce', ['scaled'], ['summed'], attrs);
  const source = makeTrainingStep(7, [
    makeScalar('k', 0.25),
    makeNode('scaled', 'Mul', ['g', 'k']),
    existing,
    makeApplyNode('summed'),
  ]);
  const { name, expectedCollectives } = await assertSameStep(source, 3);
  const queryAllReduceAttributes = async (version) =>
    (
      await server.querySql(
        "SELECT attrs FROM nodes_at WHERE graph = ? AND version = ? AND op LIKE '%AllReduce'",
        name,
        version,
      )
    )
      .flat()
      .map((text) => JSON.parse(text));
  assert.deepEqual(
    [expectedCollectives, await queryAllReduceAttributes(2)],
    ['', [{ ...attrs, group_size: 12, group_factor: 3 }]],
  );
  assert.deepEqual(await queryAllReduceAttributes(3), [attrs]);
});

test('an AllReduce of maxima is not reused', async () => {
  const existing = makeCustomNode('most', 'HcomAllReduce', ['g'], ['largest'], { reduction: 'max' });
  assert.equal(
    (await assertSameStep(makeTrainingStep(7, [existing, makeApplyNode('largest')]), 2)).expectedCollectives,
    'AllReduce',
  );
});

const makeSingleNodeGraph = (input, output) =>
  makeGraph(
    [{ ...makeTensor('x', [4, 2, 6, 8]), layout: 'NCHW' }],
    [makeCustomNode('op', 'Mystery', [input], [output])],
    ['y'],
  );

test('cut_info propagates an axis into another layout, unless it forbids sharding or the size changes', async () => {
  const moved = makeSingleNodeGraph(
    makeShardedPort('x', [1, 0, 1, 2]),
    makeShardedPort('y', [1, 0, 0, 1], { ...makeTensor('y', [6, 8, 2, 4]), layout: 'HWCN' }),
  );
  for (const [cut, axis] of Object.entries({ N: 3, H: 0 })) {
    const name = await server.submitGraph(moved);
    await server.runPasses(name, makeShardPass({ cut }));
    const gathered = "SELECT attrs ->> 'axis' FROM nodes WHERE graph = ? AND op = 'AllGather'";
    assert.deepEqual(await server.querySql(gathered, name), [[axis]]);
  }
  const strided = makeShardedPort('y', [1, 0, 1, 0], makeTensor('y', [4, 2, 3, 4]));
  for (const source of [
    makeSingleNodeGraph(makeShardedPort('x', [1, 0, 2, 0]), makeShardedPort('y', [1, 0, 1, 0])),
    makeSingleNodeGraph(makeShardedPort('x', [1, 0, 1, 0]), strided),
  ]) {
    const path = `/v1/graphs/${await server.submitGraph(source)}/passes`;
    await server.assertError(422, /the graph cannot be sharded/, 'POST', path, {
      passes: [makeShardPass({ cut: 'H' })],
    });
  }
});

test('cut_info and the mark may be written with a decimal point', async () => {
  const text = JSON.stringify(makeTrainingStep(7, [makeNode('result', 'Neg', ['g'])], { attrs: { gradient: 1 } }));
  const name = await server.submitGraph(
    text.replaceAll('[1,0]', '[1.0,0.0]').replace('"gradient":1', '"gradient":1.0'),
  );
  await server.runPasses(name, 'shard');
  assert.equal(await listCollectives(server, name), 'AllReduce');
});

test('invalid cut_info is rejected', async () => {
  const validCutInfo = [1, 0, 0, 0];
  const cases = [
    [/"op".*cut_info of input 0: entry 2 is 4, but must be 0, 1, 2 or 3/, [1, 0, 4, 0], validCutInfo],
    [/"op".*cut_info of input 0: the list has 2 entries, but the tensor has 4 axes/, [1, 0], validCutInfo],
    [/"op".*cut_info of output 0: the attribute must be a list/, validCutInfo, 'N'],
    [/"op".*cut_info of output 0: entry 0 is -1/, validCutInfo, [-1]],
  ];
  for (const [detail, input, output] of cases) {
    const name = await server.submitGraph(
      makeSingleNodeGraph(makeShardedPort('x', input), makeShardedPort('y', output)),
    );
    await server.assertError(400, detail, 'POST', `/v1/graphs/${name}/passes`, { passes: ['shard'] });
  }
});
