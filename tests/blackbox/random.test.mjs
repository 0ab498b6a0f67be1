// Properties over seeded random graphs. PASSBOOK_SEEDS=5000 runs more of them.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { makeWeights, Random } from '../support/graphs.mjs';
import { createRandomGraph, listSeeds } from '../support/random-graph.mjs';
import { assertSameBehaviour, createFeed } from '../support/runtime.mjs';
import { Server, startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const sizeChoices = [
  { n: 1, m: 1 },
  { n: 2, m: 5, 'x.2': 2 },
  { n: 3, m: 2, 'x.2': 4 },
];

test('simplify keeps the outputs, adds no operator, and reaches a fixed point', async () => {
  let [before, after] = [0, 0];
  for (const seed of listSeeds(150)) {
    const source = createRandomGraph(seed);
    const name = await server.submitGraph(source, `seed${seed}`);
    const report = await server.runPasses(name, 'simplify');
    const feeds = sizeChoices.map((sizes, i) => createFeed(source, sizes, seed * 7 + i));
    await assertSameBehaviour(server, name, feeds).catch((error) => assert.fail(`seed ${seed}: ${error.message}`));
    assert.ok(report.after.operator_count <= report.before.operator_count, `seed ${seed}`);
    assert.equal((await server.runPasses(name, 'simplify')).passes[0].changed, false, `seed ${seed}`);
    before += report.before.operator_count;
    after += report.after.operator_count;
  }
  assert.ok(after < before / 2);
});

test('a graph read back from its rows gives the same results as one kept in memory', async () => {
  const other = await new Server().startProcess();
  const passes = ['cse', 'simplify'];
  try {
    for (const seed of listSeeds(40)) {
      const name = await server.submitGraph(createRandomGraph(seed));
      await server.runPasses(name, ...passes);
      await other.submitGraph(createRandomGraph(seed), name);
      // Each run of the command line reloads the graph.
      for (const pass of passes) assert.equal(other.runCli('run-pass', name, '-p', pass).status, 0);
      assert.equal(
        String(await other.exportGraph(name, 'json')),
        String(await server.exportGraph(name, 'json')),
        `seed ${seed}`,
      );
      assert.equal(
        (await server.requestJson('PUT', `/v1/graphs/${name}`, await server.exportGraph(name, 'json'))).stats.added,
        0,
        `seed ${seed}`,
      );
    }
  } finally {
    await other.stopAndDeleteFiles();
  }
});

test('with constant inputs, folding matches the outputs of the runtime', async () => {
  for (const seed of listSeeds(60)) {
    const { inputs, nodes, ...rest } = createRandomGraph(seed);
    const fixed = inputs.slice(0, -1).map(({ name, shape }) =>
      makeWeights(
        name,
        shape.map((size) => (typeof size === 'number' ? size : 2)),
      ),
    );
    const source = { ...rest, inputs: inputs.slice(-1), nodes: [...fixed, ...nodes] };
    const name = await server.submitGraph(source);
    await server.runPasses(name, 'fold-constants');
    await assertSameBehaviour(server, name, [createFeed(source, {}, seed)]).catch((error) =>
      assert.fail(`seed ${seed}: ${error.message}`),
    );
  }
});

const boundaryNumbers = [0, 1, -1, 2, 3, -4, 63, 64, 65, 2 ** 31, -(2 ** 31), 2 ** 53, -(2 ** 53)];
const anyOperators =
  `Reshape Expand Tile Pad Slice Gather GatherND GatherElements ScatterND ScatterElements Concat Split Squeeze Unsqueeze
  Transpose Range ConstantOfShape Conv ConvTranspose MaxPool Resize MatMul Gemm Einsum ReduceSum ArgMax CumSum TopK OneHot Trilu Where
  Div Mod Pow Clip Shape Size Flatten NonZero EyeLike Softmax DepthToSpace LSTM Loop Scan SplitToSequence SequenceAt LayerNormalization`.split(
    /\s+/,
  );

function corruptNode(item, names, random) {
  const pickBoundaryNumber = () => random.pickItem(boundaryNumbers);
  const choice = random.nextInteger(0, 2);
  if (item.op === 'Const') {
    const values = Array.from({ length: random.nextInteger(0, 4) }, pickBoundaryNumber);
    item.attrs.value = { dtype: 'int64', shape: [values.length], values };
  } else if (choice === 0) item.op = random.pickItem(anyOperators);
  else if (choice === 1)
    item.inputs = item.inputs.map((name) => (random.nextBoolean(0.5) ? random.pickItem(names) : name));
  else
    item.attrs = {
      ...item.attrs,
      [random.pickItem(['axis', 'axes', 'perm', 'group', 'pads', 'to', 'keepdims'])]: random.nextBoolean(0.5)
        ? pickBoundaryNumber()
        : [pickBoundaryNumber(), pickBoundaryNumber()],
    };
}

test('invalid graphs never crash a pass', async () => {
  const passes = [
    'infer-shapes',
    'simplify',
    { name: 'partition', params: { unsupported: ['Neg'], limits: { flops: 500 } } },
    'simplify',
    'inline',
  ];
  for (const seed of listSeeds(300)) {
    const [source, random] = [createRandomGraph(seed, 12), new Random(seed)];
    const names = ['x', 'z'];
    for (const item of source.nodes) {
      if (!item.graphs && random.nextBoolean(0.06)) corruptNode(item, names, random);
      names.push(item.name);
    }
    const { status } = await server.sendRequest('PUT', `/v1/graphs/spoilt${seed}`, source);
    assert.ok(status < 500, `seed ${seed}`);
    if (status < 300) await server.runPasses(`spoilt${seed}`, ...passes);
  }
});
