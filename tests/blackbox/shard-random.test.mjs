// shard on seeded random windows and graphs, compared in ONNX Runtime. PASSBOOK_SEEDS=5000 runs more of them.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import {
  makeConstant,
  makeGraph,
  makeInt64Vector,
  makeNode,
  makeScalar,
  makeTensor,
  makeWeights,
  Random,
} from '../support/graphs.mjs';
import { createRandomGraph, listSeeds } from '../support/random-graph.mjs';
import { createShardCase } from '../support/random-shard.mjs';
import { assertSameBehaviour, createFeed, runModel } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';
import { assertShardedOutputs, assertShardedOutputsOnValidFeeds, makeShardPass } from '../support/sharding.mjs';

const server = startSharedServer();
const DEVICES = [2, 3, 4, 8];

function createWindowAttributes(random, { dilates = true, padsFreely = false } = {}) {
  const [kernel, stride] = [random.nextInteger(1, 5), random.nextInteger(1, 3)];
  const attrs = { kernel_shape: [kernel, 1], strides: [stride, random.nextInteger(1, 2)] };
  // ONNX Runtime supports no dilation with SAME, and a pool's SAME padding may not be negative.
  if (random.nextBoolean(0.25) && kernel >= stride)
    return { ...attrs, strides: [stride, 1], auto_pad: random.pickItem(['SAME_UPPER', 'SAME_LOWER', 'VALID']) };
  const pickPadding = () => random.nextInteger(0, kernel - 1 + (padsFreely ? 3 : 0));
  return {
    ...attrs,
    pads: [pickPadding(), 0, pickPadding(), 0],
    ...(dilates && { dilations: [random.nextInteger(1, 3), 1] }),
  };
}

const makeFilterWeights = (name, attrs) => makeWeights(`${name}.w`, [2, 2, ...attrs.kernel_shape]);
const addCeilMode = (random, attrs) => (attrs.auto_pad ? attrs : { ...attrs, ceil_mode: random.nextInteger(0, 1) });

// Each returns the nodes that compute `y` from `x`, which has two channels.
const layers = {
  addConv(random, x, y) {
    const attrs = createWindowAttributes(random, { padsFreely: true });
    return [
      makeFilterWeights(y, attrs),
      makeWeights(`${y}.b`, [2]),
      makeNode(y, 'Conv', [x, `${y}.w`, `${y}.b`], attrs),
    ];
  },
  addIntegerConv(random, x, y) {
    const attrs = createWindowAttributes(random, { padsFreely: true });
    const shape = [2, 2, ...attrs.kernel_shape];
    return [
      makeConstant(`${y}.w`, random.nextFloats(4 * shape[2], 0, 4).map(Math.floor), shape, 'uint8'),
      makeScalar(`${y}.zero`, 7, 'uint8'),
      makeNode(`${y}.set`, 'Greater', [x, 'half']),
      makeNode(`${y}.q`, 'Cast', [`${y}.set`], { to: 2 }),
      makeNode(`${y}.sum`, 'ConvInteger', [`${y}.q`, `${y}.w`, `${y}.zero`], attrs),
      makeNode(y, 'Cast', [`${y}.sum`], { to: 1 }),
    ];
  },
  addMaxPool: (random, x, y) => [
    makeNode(y, 'MaxPool', [x], addCeilMode(random, createWindowAttributes(random, { dilates: false }))),
  ],
  addAveragePool(random, x, y) {
    const attrs = {
      ...addCeilMode(random, createWindowAttributes(random, { dilates: false })),
      count_include_pad: random.nextInteger(0, 1),
    };
    return [makeNode(y, 'AveragePool', [x], attrs)];
  },
  addConvTranspose(random, x, y) {
    const attrs = createWindowAttributes(random);
    if (!attrs.auto_pad) attrs.output_padding = [random.nextInteger(0, attrs.strides[0] - 1), 0];
    return [makeFilterWeights(y, attrs), makeNode(y, 'ConvTranspose', [x, `${y}.w`], attrs)];
  },
  addResize: (random, x, y) => [
    makeConstant(`${y}.s`, [1, 1, random.pickItem([1, 2, 2, 3, 4, 1.5]), random.nextInteger(1, 2)], [4]),
    makeNode(y, 'Resize', [x, '', `${y}.s`], {
      mode: random.pickItem(['nearest', 'linear', 'cubic']),
      nearest_mode: random.pickItem(['floor', 'ceil', 'round_prefer_floor']),
      coordinate_transformation_mode: random.pickItem([
        'half_pixel',
        'asymmetric',
        'pytorch_half_pixel',
        'align_corners',
      ]),
    }),
  ],
  addPad(random, x, y) {
    const mode = random.pickItem(['constant', 'edge', 'reflect']);
    const pickPadAmount = () => random.nextInteger(mode === 'constant' ? -2 : 0, 4);
    return [
      makeInt64Vector(`${y}.p`, [0, 0, pickPadAmount(), 0, 0, 0, pickPadAmount(), 0]),
      makeNode(y, 'Pad', [x, `${y}.p`], { mode }),
    ];
  },
  addSlice: (random, x, y) => [
    makeInt64Vector(`${y}.from`, [random.nextInteger(0, 3)]),
    makeInt64Vector(`${y}.to`, [random.pickItem([-2, -1, 1000])]),
    makeInt64Vector(`${y}.axis`, [2]),
    makeInt64Vector(`${y}.step`, [random.nextInteger(1, 2)]),
    makeNode(y, 'Slice', [x, `${y}.from`, `${y}.to`, `${y}.axis`, `${y}.step`]),
  ],
  addExcitation: (_, x, y) => [makeNode(`${y}.mean`, 'GlobalAveragePool', [x]), makeNode(y, 'Add', [x, `${y}.mean`])],
};

function createImageGraph(random, height, kinds) {
  const nodes = [makeScalar('half', 0.5), makeNode('t0', 'Tanh', ['x'])];
  for (const [i, kind] of kinds.entries()) nodes.push(...layers[kind](random, `t${i}`, `t${i + 1}`));
  const source = makeGraph([makeTensor('x', [1, 2, height, 5])], nodes, [`t${kinds.length}`]);
  return { ...source, opset: random.pickItem([11, 13, 19, 22]) };
}

// The standard does not define a window that is longer than its padded input, although ONNX Runtime may run it.
function isWindowInBounds({ op, name, attrs }, tensors) {
  if (!attrs?.kernel_shape || op === 'ConvTranspose' || attrs.auto_pad?.startsWith('SAME')) return true;
  const rows =
    tensors[`t${Number.parseInt(name.slice(1), 10) - 1}`].dims[2] + (attrs.pads ? attrs.pads[0] + attrs.pads[2] : 0);
  return rows > (attrs.kernel_shape[0] - 1) * (attrs.dilations?.[0] ?? 1);
}

// Runs the sharded graph at each height at which the original is valid, and resolves to whether any height was valid.
async function checkImage(source, devices, heights) {
  const outputs = source.nodes.map((item) => item.name).filter((name) => /^t\d$/.test(name));
  const original = await server.exportGraph(await server.submitGraph({ ...source, outputs }));
  const feeds = [];
  for (const feed of heights.map((height) => createFeed(source, { height }))) {
    const [tensors] = await runModel(original, feed).catch(() => []);
    if (
      tensors &&
      outputs.every((name) => tensors[name].size) &&
      source.nodes.every((item) => isWindowInBounds(item, tensors))
    )
      feeds.push(feed);
  }
  if (feeds.length) await assertShardedOutputs(server, source, { devices, cut: 'H', axes: { x: 2 } }, { feeds });
  return feeds.length > 0;
}

test('halos are correct for any kernel, stride, dilation and padding, at static and symbolic heights', async () => {
  const kinds = Object.keys(layers);
  let checked = 0;
  for (const seed of listSeeds(100)) {
    const random = new Random(seed);
    const devices = DEVICES[seed % 4];
    const chosen = [
      random.pickItem(['addConv', ...kinds]),
      ...Array.from({ length: seed % 3 }, () => random.pickItem(kinds)),
    ];
    const heights = [random.nextInteger(devices, 12), random.nextInteger(13, 24), random.nextInteger(25, 45)];
    const isStatic = random.nextBoolean(0.5);
    const source = createImageGraph(random, isStatic ? random.pickItem(heights) : 'height', chosen);
    checked += await checkImage(source, devices, isStatic ? [0] : heights).catch((error) =>
      assert.fail(`seed ${seed}: ${error.message}`),
    );
  }
  assert.ok(checked > 0.8 * listSeeds(100).length, `only ${checked} graphs ran`);
});

test('a random graph keeps its outputs for any choice of sharded axes', async () => {
  let sharded = 0;
  for (const seed of listSeeds(50)) {
    const random = new Random(seed);
    const source = createRandomGraph(seed);
    const devices = random.pickItem([2, 2, 3, 4]);
    const listShardableAxes = ({ shape }) => [...shape.keys()].filter((axis) => !(shape[axis] < devices));
    const axes = Object.fromEntries(
      source.inputs.map((input) => [input.name, random.pickItem(listShardableAxes(input)) ?? null]),
    );
    const name = await server.submitGraph(source);
    const passes = [makeShardPass({ devices, axes }), ...(seed % 3 ? [] : ['simplify']), 'merge-ranks'];
    const { status, bytes } = await server.sendRequest('POST', `/v1/graphs/${name}/passes`, { passes });
    if (status !== 200) {
      assert.match(String(bytes), /the graph cannot be sharded/, `seed ${seed}`);
      continue;
    }
    sharded++;
    const symbols = source.inputs.flatMap(({ shape }) => shape).filter((size) => typeof size === 'string');
    const feeds = [1, 2, 5].map((size) => createFeed(source, Object.fromEntries(symbols.map((s) => [s, size])), seed));
    await assertSameBehaviour(server, name, feeds).catch((error) => assert.fail(`seed ${seed}: ${error.message}`));
  }
  assert.ok(sharded > 0.6 * listSeeds(50).length, `only ${sharded} graphs were sharded`);
});

test('empty tensors and differing sizes of one symbol keep the outputs, in any opset and inside bodies', async () => {
  let runCount = 0;
  for (const seed of listSeeds(80)) {
    runCount += await assertShardedOutputsOnValidFeeds(server, createShardCase(seed)).catch((error) =>
      assert.fail(`seed ${seed}: ${error.message}`),
    );
  }
  assert.ok(runCount > 8 * listSeeds(80).length, `only ${runCount} feeds were valid`);
});
