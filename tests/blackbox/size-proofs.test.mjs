// The shape analysis relies only on what the graph proves. Each rewrite is compared in ONNX Runtime.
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
  Random,
} from '../support/graphs.mjs';
import { decodeModel } from '../support/onnx.mjs';
import { assertSameBehaviour, assertSameOutputs, createFeed, runModel } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const makeEqualSymbolsPass = (name) => ({ name, params: { assume_equal_symbols: true } });
const makeConcatNode = (name, inputs, axis = 0) => makeNode(name, 'Concat', inputs, { axis });
const readSize = (name, input, axis) => makeNode(name, 'Shape', [input], { start: axis, end: axis + 1 });

// `shapes` overrides the declared shapes by input name, so that axes with one symbol can differ.
const makeFeed = (source, shapes) =>
  createFeed({ inputs: source.inputs.map((input) => ({ ...input, shape: shapes[input.name] ?? input.shape })) });

// Resolves to the operators that simplify leaves, after comparing the outputs for each set of input shapes.
async function assertSimplifiedOutputs(source, ...shapeSets) {
  const name = await server.submitGraph(source);
  await server.runPasses(name, 'simplify');
  await assertSameBehaviour(
    server,
    name,
    shapeSets.map((shapes) => makeFeed(source, shapes)),
  );
  assert.equal((await server.runPasses(name, 'simplify')).passes[0].changed, false, 'a second run changed the graph');
  return server.listOperators(name);
}

async function inferShapes(source, pass = 'infer-shapes') {
  const name = await server.submitGraph(source);
  await server.runPasses(name, pass);
  const rows = await server.querySql('SELECT name, shape FROM tensors WHERE graph = ?', name);
  return Object.fromEntries(rows.map(([key, shape]) => [key, JSON.parse(shape)]));
}

// A graph whose output "same" compares the sizes "n" of x and y, ahead of the nodes that may prove them equal.
const makeSizeComparison = (xShape, yShape, nodes, outputs = ['z'], moreInputs = []) =>
  makeGraph(
    [makeTensor('x', xShape), makeTensor('y', yShape), ...moreInputs],
    [
      readSize('xSize', 'x', xShape.indexOf('n')),
      readSize('ySize', 'y', yShape.indexOf('n')),
      makeNode('same', 'Equal', ['xSize', 'ySize']),
      ...nodes,
    ],
    ['same', ...outputs],
  );

test('sizes that share a symbol may differ, unless assume_equal_symbols is set', async () => {
  const source = makeSizeComparison(['n'], ['n'], [makeNode('z', 'Add', ['x', 'y'])]);
  assert.equal(await assertSimplifiedOutputs(source, { x: [3], y: [1] }, {}), 'Add Equal Shape Shape');
  const name = await server.submitGraph(source);
  await server.runPasses(name, makeEqualSymbolsPass('simplify'));
  assert.equal(await server.listOperators(name), 'Add');
});

test('sizes that are not proved equal are numbered, and the interface keeps its names', async () => {
  const source = makeGraph(
    [makeTensor('x', ['n', 'n', 'm']), makeTensor('y', ['n.2', 'n.2+m'])],
    [makeNode('a', 'Relu', ['x']), makeNode('b', 'Relu', ['y']), makeNode('z', 'Neg', ['a'])],
    [makeTensor('z', ['n', 'n', 'm']), 'b'],
  );
  assert.deepEqual((await inferShapes(source)).a, ['n.1', 'n.2_', 'm']);
  assert.deepEqual((await inferShapes(source, makeEqualSymbolsPass('infer-shapes'))).a, ['n', 'n', 'm']);
  const name = await server.submitGraph(source);
  await server.runPasses(name, 'infer-shapes');
  const exported = decodeModel(await server.exportGraph(name)).graph;
  for (const port of [exported.input[0], exported.output[0]])
    assert.deepEqual(
      port.type.tensorType.shape.dim.map((dim) => dim.dimParam),
      ['n', 'n', 'm'],
    );
});

test('an inferred size does not take the name of an unrelated input size', async () => {
  const inputs = [makeTensor('x', ['p']), makeTensor('y', ['s']), makeTensor('mask', ['p+s'])];
  const shapes = await inferShapes(
    makeGraph(inputs, [makeConcatNode('all', ['x', 'y']), makeNode('z', 'Relu', ['all'])], ['z']),
  );
  assert.deepEqual(shapes.all, ['p+s+0']);
});

const makePadNode = (name, input) => makeNode(name, 'Pad', [input, 'pads']);
const proofs = {
  MatMul: [[2, 'n'], ['n', 2], [makeNode('z', 'MatMul', ['x', 'y'])]],
  Gemm: [['n', 2], ['n', 4], [makeNode('z', 'Gemm', ['x', 'y'], { transA: 1 })]],
  Concat: [['n', 2], ['n', 4], [makeConcatNode('z', ['x', 'y'], 1)]],
  Conv: [[1, 'n', 4], [2, 'n', 1], [makeNode('z', 'Conv', ['x', 'y'])]],
  Reshape: [
    ['n', 2],
    [2, 'n'],
    [makeNode('target', 'Shape', ['y']), makeNode('z', 'Reshape', ['x', 'target'], { allowzero: 1 })],
  ],
  'broadcasting of sizes above 1': [
    ['n'],
    ['n'],
    [makeInt64Vector('pads', [1, 1]), makePadNode('a', 'x'), makePadNode('b', 'y'), makeNode('z', 'Add', ['a', 'b'])],
  ],
};

for (const [operator, operands] of Object.entries(proofs))
  test(`${operator} proves two sizes equal`, async () => {
    assert.doesNotMatch(await assertSimplifiedOutputs(makeSizeComparison(...operands), {}), /Equal/);
  });

test('a node that may not run proves nothing', async () => {
  const shapes = [
    [2, 'n'],
    ['n', 2],
  ];
  const multiply = makeNode('product', 'MatMul', ['x', 'y']);
  const skip = makeGraph([], [makeNode('other', 'Relu', ['x'])], ['other']);
  const branch = [
    makeNode('isSame', 'Squeeze', ['same']),
    makeIfNode('z', 'isSame', makeGraph([], [multiply], ['product']), skip),
  ];
  const body = makeGraph(
    [makeTensor('i', [], 'int64'), makeTensor('go', [], 'bool'), makeTensor('state', [2, 2])],
    [makeNode('again', 'Identity', ['go']), multiply],
    [makeTensor('again', [], 'bool'), 'product'],
  );
  const loop = [
    makeNode('tripCount', 'Cast', ['same'], { to: 7 }),
    makeWeights('start', [2, 2]),
    makeNode('z', 'Loop', ['tripCount', '', 'start'], {}, { graphs: { body } }),
  ];
  for (const nodes of [branch, loop])
    assert.match(
      await assertSimplifiedOutputs(makeSizeComparison(...shapes, nodes), { x: [2, 3], y: [4, 2] }, {}),
      /Equal/,
    );
  assert.equal(await assertSimplifiedOutputs(makeSizeComparison(...shapes, [multiply], []), {}), 'Equal Shape Shape');
});

test('a call proves what its function does', async () => {
  const source = makeSizeComparison(
    [2, 'n'],
    ['n', 2],
    [makeNode('z', 'Multiply', ['x', 'y'], {}, { domain: 'local' })],
  );
  source.functions = [
    { name: 'Multiply', domain: 'local', ...makeGraph(['a', 'b'], [makeNode('c', 'MatMul', ['a', 'b'])], ['c']) },
  ];
  assert.deepEqual((await inferShapes(source)).z, [2, 2]);
  const name = await server.submitGraph(source);
  await server.runPasses(name, 'fold-constants');
  assert.doesNotMatch(await server.listOperators(name), /Equal/);
});

test('a Concat input that may be empty does not constrain the other sizes', async () => {
  const makeCacheGraph = (order, length) =>
    makeGraph(
      [makeTensor('past', [1, 'p', 4]), makeTensor('x', ['b', length, 4])],
      [makeConcatNode('all', order, 1), readSize('batch', 'all', 0)],
      ['batch'],
    );
  for (const order of [
    ['past', 'x'],
    ['x', 'past'],
  ]) {
    const shapeSets = [
      { past: [1, 0, 4], x: [2, 3, 4] },
      { past: [1, 2, 4], x: [2, 0, 4] },
    ];
    assert.equal(await assertSimplifiedOutputs(makeCacheGraph(order, 's'), ...shapeSets), 'Concat Shape');
    assert.deepEqual((await inferShapes(makeCacheGraph(order, 's'))).all, [null, 'p+s', 4]);
    assert.deepEqual((await inferShapes(makeCacheGraph(order, 1))).all, ['b', 'p+1', 4]);
  }
  const unproved = makeSizeComparison(['n', 'p'], ['n', 2], [makeConcatNode('z', ['x', 'y'], 1)]);
  assert.match(await assertSimplifiedOutputs(unproved, { x: [1, 0], y: [3, 2] }), /Equal/);
});

test('an empty first input of a Concat is kept if it can determine the sizes of the result', async () => {
  const makeEmptyConcatGraph = (order) =>
    makeGraph([makeTensor('empty', ['a', 0]), makeTensor('x', ['b', 's'])], [makeConcatNode('y', order, 1)], ['y']);
  const shapes = { empty: [1, 0], x: [2, 0] };
  assert.equal(await assertSimplifiedOutputs(makeEmptyConcatGraph(['empty', 'x']), shapes), 'Concat');
  assert.equal(await assertSimplifiedOutputs(makeEmptyConcatGraph(['x', 'empty']), shapes), 'Identity');
});

test('a computed size in a Reshape target may be a 0 that copies', async () => {
  const makeReshapeGraph = (inputs, sizeSource, rest, attrs) =>
    makeGraph(
      inputs,
      [
        readSize('size', ...sizeSource),
        makeInt64Vector('rest', rest),
        makeConcatNode('target', ['size', 'rest']),
        makeNode('r', 'Reshape', ['x', 'target'], attrs),
        makeNode('y', 'Shape', ['r']),
      ],
      ['y'],
    );
  const unrelated = [makeTensor('x', [2, 3]), makeTensor('e', ['n'])];
  await assertSimplifiedOutputs(makeReshapeGraph(unrelated, ['e', 0], [-1]), { e: [0] }, { e: [6] });
  assert.deepEqual((await inferShapes(makeReshapeGraph(unrelated, ['e', 0], [-1]))).r, [null, null]);
  assert.deepEqual((await inferShapes(makeReshapeGraph(unrelated, ['e', 0], [3]))).r, [2, 3]);
  assert.deepEqual((await inferShapes(makeReshapeGraph(unrelated, ['e', 0], [-1], { allowzero: 1 }))).r, ['n', '6//n']);
  assert.deepEqual((await inferShapes(makeReshapeGraph([makeTensor('x', ['m', 'n'])], ['x', 1], [-1]))).r, ['n', 'm']);
});

test('a constant 0 copies from the input that the Reshape had', async () => {
  const nodes = [
    makeInt64Vector('swapped', [5, 0]),
    makeNode('a', 'Reshape', ['x', 'swapped'], { allowzero: 1 }),
    makeInt64Vector('copies', [0, 0, 1]),
    makeNode('y', 'Reshape', ['a', 'copies']),
  ];
  await assertSimplifiedOutputs(makeGraph([makeTensor('x', [0, 5])], nodes, ['y']), {});
});

test('arithmetic on sizes is propagated only where it cannot overflow', async () => {
  const isNegative = (dtype, to, op, operand) =>
    makeGraph(
      [makeTensor('x', ['n'])],
      [
        makeNode('shape', 'Shape', ['x']),
        makeNode('size', 'Cast', ['shape'], { to }),
        makeConstant('operand', [operand], [1], dtype),
        makeNode('result', op, ['size', 'operand']),
        makeConstant('zero', [0], [1], dtype),
        makeNode('y', 'Less', ['result', 'zero']),
      ],
      ['y'],
    );
  const sizes = [{ x: [2] }, { x: [3000] }];
  assert.match(await assertSimplifiedOutputs(isNegative('int32', 6, 'Mul', 1103515245), ...sizes), /Less/);
  assert.match(await assertSimplifiedOutputs(isNegative('int32', 6, 'Add', 2 ** 31 - 2), ...sizes), /Less/);
  assert.match(await assertSimplifiedOutputs(isNegative('int64', 7, 'Mul', 2 ** 52), ...sizes), /Less/);
  assert.equal(await assertSimplifiedOutputs(isNegative('int32', 6, 'Div', 2), ...sizes), '');
  assert.equal(await assertSimplifiedOutputs(isNegative('int64', 7, 'Mul', 1103515245), ...sizes), '');
});

test('a Cast to int32 keeps a size, but not any product of sizes', async () => {
  const isNegative = (nodes) =>
    makeGraph(
      [makeTensor('x', ['n'])],
      [
        ...nodes,
        makeNode('narrow', 'Cast', ['wide'], { to: 6 }),
        makeConstant('zero', [0], [1], 'int32'),
        makeNode('y', 'Less', ['narrow', 'zero']),
      ],
      ['y'],
    );
  const square = [makeNode('size', 'Shape', ['x']), makeNode('wide', 'Mul', ['size', 'size'])];
  assert.match(await assertSimplifiedOutputs(isNegative(square), { x: [50000] }), /Less/);
  assert.equal(
    await assertSimplifiedOutputs(
      isNegative([makeConcatNode('twice', ['x', 'x']), makeNode('wide', 'Shape', ['twice'])]),
      {},
    ),
    '',
  );
});

test('SplitToSequence becomes a Split only where it keeps the axis', async () => {
  const makeUnbindGraph = (keepdims) =>
    makeGraph(
      [makeTensor('x', [2, 3])],
      [
        makeScalar('one', 1, 'int64'),
        makeNode('rows', 'SplitToSequence', ['x', 'one'], { keepdims }),
        makeNode('row', 'SequenceAt', ['rows', 'one']),
        makeNode('weights', 'Softmax', ['row'], { axis: 0 }),
        makeInt64Vector('flat', [-1]),
        makeNode('y', 'Reshape', ['weights', 'flat']),
      ],
      ['y'],
    );
  assert.equal(await assertSimplifiedOutputs(makeUnbindGraph(0), {}), 'Reshape SequenceAt Softmax SplitToSequence');
  assert.equal(await assertSimplifiedOutputs(makeUnbindGraph(1), {}), 'Reshape Softmax Split');
});

test('a pool has one window where its input is smaller than the window', async () => {
  const source = makeGraph(
    [makeTensor('x', [1, 1, 'h'])],
    [
      makeNode('pooled', 'MaxPool', ['x'], { kernel_shape: [2], strides: [2] }),
      readSize('pooledSize', 'pooled', 2),
      readSize('size', 'x', 2),
      makeInt64Vector('two', [2]),
      makeNode('half', 'Div', ['size', 'two']),
      makeNode('y', 'Sub', ['pooledSize', 'half']),
    ],
    ['y'],
  );
  await assertSimplifiedOutputs(source, { x: [1, 1, 1] }, { x: [1, 1, 5] });
});

test('a quotient is 0 only where the dividend is proved smaller than the divisor', async () => {
  const makeDivisionGraph = (divisor) =>
    makeGraph(
      [makeTensor('x', ['n'])],
      [
        makeNode('size', 'Shape', ['x']),
        makeInt64Vector('three', [3]),
        makeInt64Vector('one', [1]),
        makeInt64Vector('divisor', [divisor]),
        makeNode('remainder', 'Mod', ['size', 'three']),
        makeNode('excess', 'Sub', ['remainder', 'one']),
        makeNode('y', 'Div', ['excess', 'divisor']),
      ],
      ['y'],
    );
  const sizes = [{ x: [3] }, { x: [4] }, { x: [5] }];
  assert.equal(await assertSimplifiedOutputs(makeDivisionGraph(2), ...sizes), '');
  assert.match(await assertSimplifiedOutputs(makeDivisionGraph(1), ...sizes), /Mod/);
});

test('a later node that requires elements proves that a Concat input is not empty', async () => {
  const source = makeGraph(
    [makeTensor('past', ['b', 'p']), makeTensor('x', ['b', 's'])],
    [makeConcatNode('all', ['past', 'x'], 1), makeWeights('w', [4, 2]), makeNode('y', 'MatMul', ['x', 'w'])],
    ['all', 'y'],
  );
  assert.deepEqual((await inferShapes(source)).all, ['b.2', 'p+s']);
});

const mismatches = {
  Add: [
    [makeNode('y', 'Add', ['x', 'w'])],
    [3, 4],
    /broadcast sizes do not match: 5 and 4 \(input shapes \[3,5\], \[3,4\]\)/,
  ],
  MatMul: [[makeNode('y', 'MatMul', ['x', 'w'])], [4, 2], /inner sizes do not match: 5 and 4/],
  Gemm: [[makeNode('y', 'Gemm', ['x', 'w'], { transB: 1 })], [2, 4], /inner sizes do not match: 5 and 4/],
  Concat: [[makeConcatNode('y', ['x', 'w'])], [2, 4], /sizes of a non-concatenated axis do not match: 5 and 4/],
  Split: [
    [makeInt64Vector('parts', [1, 3]), makeNode('y', 'Split', ['x', 'parts'], { axis: 1 }, { outputs: ['y', 'rest'] })],
    [1],
    /sum of the parts do not match: 5 and 4/,
  ],
  Conv: [
    [
      makeInt64Vector('last', [2]),
      makeNode('image', 'Unsqueeze', ['x', 'last']),
      makeNode('y', 'Conv', ['image', 'w']),
    ],
    [2, 4, 1],
    /channel counts .* do not match: 5 and 4/,
  ],
  LayerNormalization: [[makeNode('y', 'LayerNormalization', ['x', 'w'])], [4], /scale .* do not match: 4 and 5/],
};

for (const [operator, [nodes, weightShape, message]] of Object.entries(mismatches))
  test(`sizes that are incompatible with ${operator} are an error that names them`, async () => {
    const name = await server.submitGraph(
      makeGraph([makeTensor('x', [3, 'n'])], [makeWeights('w', weightShape), ...nodes], ['y']),
    );
    const makeSetShapePass = (n) => ({ name: 'set-shape', params: { symbols: { n } } });
    await server.assertError(422, message, 'POST', `/v1/graphs/${name}/passes`, { passes: [makeSetShapePass(5)] });
    assert.equal((await server.runPasses(name, makeSetShapePass(4))).passes[0].changed, true);
  });

// Each step reads earlier matrices `a` and `b`, and computes the matrix `y`.
const randomSteps = [
  (y, a, b) => [makeNode(y, 'Add', [a, b])],
  (y, a, b) => [makeNode(y, 'MatMul', [a, b])],
  (y, a) => [makeNode(y, 'Transpose', [a])],
  (y, a, b, axis) => [makeConcatNode(y, [a, b], axis)],
  (y, a, b) => [makeNode(`${y}.shape`, 'Shape', [b]), makeNode(y, 'Expand', [a, `${y}.shape`])],
  (y, a, b) => [makeNode(`${y}.shape`, 'Shape', [b]), makeNode(y, 'Reshape', [a, `${y}.shape`])],
  (y, a, b) => [
    makeNode(`${y}.shape`, 'Shape', [b]),
    makeInt64Vector(`${y}.starts`, [0, 0]),
    makeNode(y, 'Slice', [a, `${y}.starts`, `${y}.shape`]),
  ],
  (y, a, b, axis) => [
    readSize(`${y}.size`, b, axis),
    makeInt64Vector(`${y}.rest`, [-1]),
    makeConcatNode(`${y}.target`, [`${y}.size`, `${y}.rest`]),
    makeNode(y, 'Reshape', [a, `${y}.target`]),
  ],
];

function makeRandomGraph(random) {
  const matrices = ['a', 'b', 'c'];
  const inputs = matrices.map((name) =>
    makeTensor(name, [random.pickItem(['n', 'n', 2]), random.pickItem(['n', 'm'])]),
  );
  const nodes = [];
  for (const y of ['d', 'e', 'f', 'g']) {
    nodes.push(
      ...random.pickItem(randomSteps)(
        y,
        random.pickItem(matrices),
        random.pickItem(matrices),
        random.nextInteger(0, 1),
      ),
    );
    matrices.push(y);
  }
  const shapeNodes = matrices.map((name) => makeNode(`${name}.sizes`, 'Shape', [name]));
  return makeGraph(
    inputs,
    [
      ...nodes,
      ...shapeNodes,
      makeConcatNode(
        'sizes',
        shapeNodes.map(({ name }) => name),
      ),
    ],
    ['g', 'sizes'],
  );
}

test('simplify keeps the outputs of random graphs whose sizes differ under one symbol', async () => {
  let comparedCount = 0;
  for (let seed = 1; seed <= 40; seed++) {
    const random = new Random(seed);
    const source = makeRandomGraph(random);
    const name = await server.submitGraph(source);
    const original = await server.exportGraph(name);
    await server.runPasses(name, 'simplify', 'infer-shapes');
    const simplified = await server.exportGraph(name);
    for (let trial = 0; trial < 12; trial++) {
      const pickSize = (size) => (typeof size === 'number' ? size : random.pickItem([1, 2, 2, 4]));
      const feed = createFeed({
        inputs: source.inputs.map((input) => ({ ...input, shape: input.shape.map(pickSize) })),
      });
      const expected = await runModel(original, feed).catch(() => null);
      if (!expected) continue;
      await assert.doesNotReject(
        async () => assertSameOutputs((await runModel(simplified, feed))[0], expected[0]),
        `seed ${seed}`,
      );
      comparedCount++;
    }
  }
  assert.ok(comparedCount > 80, `only ${comparedCount} inputs were valid`);
});
