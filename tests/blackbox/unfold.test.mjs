// unfold on hand-written fused graphs, and how the verifier and the exporters handle them.
import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import { makeGraph, makeIfNode, makeNode, makeScalar, makeTensor } from '../support/graphs.mjs';
import { KernelBuilder, makeFusedModel, makeSimpleKernel } from '../support/kernels.mjs';
import { assertKernelOutputs, createSymbolicFeed, interpretModel } from '../support/loop-nest.mjs';
import { assertSameBehaviour, createFeed, runModel } from '../support/runtime.mjs';
import { repositoryRoot, startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const symbols = { s0: 2, s1: 3, s2: 4, n: 3, m: 5 };
const makeUnaryKernel = (name, op, source, shape, overrides) =>
  makeSimpleKernel(name, op, shape, [[source, shape]], overrides);
const makeConcatKernel = (name, axis, sizes, sources) =>
  makeSimpleKernel(name, 'Concat', sizes, sources, { attrs: { axis } });
const listKernels = (model) => model.nodes[0].graphs.body.nodes;
const queryLoopSizes = (name) =>
  server.querySql(
    `SELECT s.attrs ->> '$.attrs.sizes' FROM scopes s JOIN nodes n ON n.graph = s.graph AND n.id = s.owner
     WHERE s.graph = ? AND n.op = 'Kernel' ORDER BY 1`,
    name,
  );

// Checks the outputs before and after unfold, and the remaining operators.
async function assertUnfoldedKernels(source, operators) {
  const [name, feed] = [await server.submitGraph(source), createSymbolicFeed(source, symbols, 1)];
  const expected = interpretModel(source, feed, symbols);
  await assertKernelOutputs(server, name, feed, symbols, expected);
  const [report] = (await server.runPasses(name, 'unfold')).passes;
  const text = String(await server.exportGraph(name, 'text'));
  if (operators) assert.equal(await server.listOperators(name), operators, text);
  await assertKernelOutputs(server, name, feed, symbols, expected);
  return { ...report, name, text, reasons: (report.notes ?? []).map(({ reason }) => reason).join('\n') };
}

function makeExampleModel() {
  const [narrow, wide, joined] = [
    ['s0', 's1'],
    ['s0', 's2'],
    ['s0', 's1+2*s2'],
  ];
  const kernels = [
    makeSimpleKernel('A', 'Add', narrow, [
      ['a', narrow],
      ['b', narrow],
    ]),
    makeSimpleKernel(
      'B',
      'Add',
      wide,
      [
        ['c', wide],
        ['d', wide],
      ],
      { stores: 2 },
    ),
    makeConcatKernel('C', 1, joined, [
      ['A', narrow],
      ['B', wide],
      ['B.1', wide],
    ]),
    makeUnaryKernel('P', 'Abs', 'C', joined),
  ];
  return makeFusedModel(
    [makeTensor('a', narrow), makeTensor('b', narrow), makeTensor('c', wide), makeTensor('d', wide)],
    kernels,
    ['P'],
  );
}

test('two sums, a Concat and an Abs become one kernel of 14 nodes', async () => {
  const { name, stats } = await assertUnfoldedKernels(makeExampleModel());
  const inside = await server.querySql(
    `SELECT op, count(*) FROM nodes WHERE graph = ?1 AND op != 'NetOutput'
     AND scope IN (SELECT id FROM scopes WHERE graph = ?1 AND owner) GROUP BY op`,
    name,
  );
  assert.deepEqual(Object.fromEntries(inside), { Data: 4, Load: 4, Add: 2, Concat: 1, Abs: 1, Store: 1, Output: 1 });
  assert.deepEqual(await queryLoopSizes(name), [['["s0","s1+2*s2"]']]);
  const row = 4 * stats.assumed_batch * stats.assumed_size;
  const trafficKeys = ['loaded_before', 'stored_before', 'loaded_after', 'stored_after'].map(
    (key) => stats[`bytes_${key}`] / row,
  );
  assert.deepEqual(trafficKeys, [10, 9, 4, 3]);
  const extents =
    "SELECT t.info ->> '$.attrs.extents' FROM tensors t JOIN nodes n ON n.graph = t.graph AND n.id = t.node";
  assert.deepEqual(await server.querySql(`${extents} WHERE n.graph = ? AND op = 'Add' ORDER BY 1`, name), [
    ['["s0","s1"]'],
    ['["s0","s2"]'],
  ]);
});

test('no Concat is needed, and a kernel of lower rank gains the axes that it lacks', async () => {
  const add = new KernelBuilder('sum', ['n', 4, 'm'], ['i', 'j', 'k']);
  add.addStore(
    add.addOp('Add', [add.addLoad('x', ['n', 4, 'm']), add.addLoad('row', ['n', 'm'], { axes: ['i', 'k'] })]),
  );
  const source = makeFusedModel(
    [makeTensor('x', ['n', 4, 'm']), makeTensor('r', ['n', 'm'])],
    [makeUnaryKernel('row', 'Neg', 'r', ['n', 'm']), add.buildNode()],
    ['sum'],
  );
  const { name, text } = await assertUnfoldedKernels(source, 'Add Kernel Load Load Neg Output Store');
  assert.match(text, /body for i<n, j<4, k<m:/);
  assert.match(text, /\[i<n, j<1, k<m\] at m\*i \+ k = Neg/);
  const diff = String(await server.requestBytes('GET', `/v1/graphs/${name}/diff?from=1&to=2&format=text`));
  for (const pattern of [/extents.*\["n","1","m"\]/, /strides.*\["m","0","1"\]/, /axes.*\["i","j","k"\]/])
    assert.match(diff, pattern);
});

test('equal Loads are merged, also where the first Load of the buffer is another', async () => {
  const accessPatterns = [
    {},
    { offset: 1 },
    { strides: [2] },
    { offset: 1 },
    { strides: ['1+1'] },
    { offset: 1, extents: [1] },
  ];
  const kernels = accessPatterns.map((accessPattern, i) =>
    makeSimpleKernel(
      `k${i}`,
      'Add',
      [3],
      [
        ['x', [6], { extents: [3], ...accessPattern }],
        ['y', [3]],
      ],
    ),
  );
  const source = makeFusedModel(
    [makeTensor('x', [6]), makeTensor('y', [3])],
    kernels,
    kernels.map(({ name }) => name),
  );
  const { stats, text } = await assertUnfoldedKernels(source);
  assert.deepEqual(text.match(/(?<=Load ).*/g).sort(), ['x[1 + z0]', 'x[1]', 'x[2*z0]', 'x[z0]', 'y[z0]']);
  assert.equal(stats.loads_merged, 7);
});

test('a Load that converts is neither merged with one that does not, nor bypassed', async () => {
  const rounded = new KernelBuilder('rounded', [4]);
  const integerValue = rounded.addOp('Cast', [rounded.addLoad('t', [4], { dtype: 'int32' })], { attrs: { to: 1 } });
  rounded.addStore(rounded.addOp('Sub', [rounded.addLoad('t', [4]), integerValue]));
  const source = makeFusedModel(
    [makeTensor('x', [4])],
    [makeUnaryKernel('t', 'Abs', 'x', [4]), rounded.buildNode()],
    ['rounded'],
  );
  const [name, feed] = [await server.submitGraph(source), createFeed(source)];
  assert.equal((await server.runPasses(name, 'unfold')).passes[0].stats.loads_after, 2);
  assert.deepEqual(
    (await runModel(await server.exportGraph(name), feed))[0].y0.data,
    feed.x.data.map((x) => Math.abs(x) % 1),
  );
});

for (const [description, accessPattern] of Object.entries({
  transposes: { strides: [1, 3] },
  reverses: { offset: 8, strides: [-3, -1] },
  'slices a row': { offset: 3, extents: [1, 3] },
  'slices from the start': { extents: [1, 3] },
  'repeats a column': { strides: [3, 0] },
})) {
  test(`a Load that ${description} is not bypassed`, async () => {
    const kernels = [
      makeUnaryKernel('t', 'Tanh', 'x', [3, 3]),
      makeSimpleKernel(
        'u',
        'Sub',
        [3, 3],
        [
          ['t', [3, 3]],
          ['t', [3, 3], accessPattern],
        ],
      ),
    ];
    const { stats } = await assertUnfoldedKernels(
      makeFusedModel([makeTensor('x', [3, 3])], kernels, ['u']),
      'Kernel Load Load Output Output Store Store Sub Tanh',
    );
    assert.equal(stats.loads_bypassed, 1);
  });
}

test('a Load that transposes back what its Store transposed is bypassed', async () => {
  const transposed = new KernelBuilder('t', [2, 3]);
  transposed.addStore(transposed.addOp('Tanh', [transposed.addLoad('x', [2, 3])]), { shape: [3, 2], strides: [1, 2] });
  const transposedBack = makeSimpleKernel('u', 'Neg', [2, 3], [['t', [3, 2], { extents: [2, 3], strides: [1, 2] }]]);
  await assertUnfoldedKernels(
    makeFusedModel([makeTensor('x', [2, 3])], [transposed.buildNode(), transposedBack], ['u']),
    'Kernel Load Neg Output Store Tanh',
  );
});

test('outputs keep their order and their Stores, inputs keep their indices, and dead kernels are removed', async () => {
  const kernels = [
    makeUnaryKernel('a', 'Tanh', 'x', [3]),
    makeUnaryKernel('b', 'Neg', 'a', [3]),
    makeUnaryKernel('dead', 'Relu', 'b', [3]),
  ];
  const source = makeFusedModel([makeTensor('unread', [2]), makeTensor('x', [3])], kernels, ['b', 'a', 'b']);
  const { text } = await assertUnfoldedKernels(source, 'Kernel Load Neg Output Output Output Store Store Store Tanh');
  assert.match(text, / {6}x: float32\[3\] = Data \{index=1\}/);
});

test('the outer inputs inherit the dtype and loop attributes of the inner inputs', async () => {
  const kernels = [
    makeUnaryKernel('a', 'Tanh', 'x', [3]),
    makeSimpleKernel(
      'b',
      'Add',
      [2, 3],
      [
        ['a', [3], { axes: ['z1'] }],
        ['y', [2, 3]],
      ],
    ),
  ];
  kernels[0].graphs.body.inputs[0].attrs = { extents: [3], strides: [1], placement: 'sram' };
  const { text } = await assertUnfoldedKernels(
    makeFusedModel([makeTensor('x', [3]), makeTensor('y', [2, 3])], kernels, ['b']),
  );
  assert.match(text, /x: float32\[3\]\[z0<1, z1<3\] at z1\{placement="sram"\} = Data \{index=0\}/);
});

test('axes are not matched greedily by size: an ambiguous mapping excludes the kernel, unless the mapping is recorded', async () => {
  const makeModel = (attrs) => {
    const add = makeSimpleKernel(
      'sum',
      'Add',
      ['n', 'n'],
      [
        ['x', ['n', 'n']],
        ['row', ['n'], { axes: ['z1'] }],
      ],
    );
    return makeFusedModel(
      [makeTensor('x', ['n', 'n']), makeTensor('r', ['n'])],
      [makeUnaryKernel('row', 'Neg', 'r', ['n'], { axes: ['z1'] }), add],
      ['sum'],
      attrs,
    );
  };
  const { changed, notes } = await assertUnfoldedKernels(makeModel());
  assert.deepEqual([changed, notes[0].name], [false, 'fused']);
  assert.match(notes[0].reason, /ambiguous: the axis "z1" of "row" could be "z0" or "z1"/);
  await assertUnfoldedKernels(makeModel({ axes: ['z0', 'z1'] }), 'Add Kernel Load Load Neg Output Store');
});

test('sizes match only when they are provably equal', async () => {
  const inputs = [makeTensor('x', ['n', 4]), makeTensor('r', ['s1'])];
  const lower = await assertUnfoldedKernels(
    makeFusedModel(
      inputs,
      [makeUnaryKernel('a', 'Neg', 'x', ['n', 4]), makeUnaryKernel('b', 'Neg', 'r', ['s1'])],
      ['a', 'b'],
    ),
  );
  assert.deepEqual(
    [lower.changed, lower.reasons],
    [false, 'the sizes of kernel "b" are not provably those of common axes'],
  );
  const makeHalfKernel = (name, size) =>
    makeSimpleKernel(name, 'Neg', [size], [['x', ['n', 4], { extents: [size], strides: [1] }]]);
  const same = await assertUnfoldedKernels(
    makeFusedModel(inputs, [makeHalfKernel('a', '2*(n+1)'), makeHalfKernel('b', 'n + 2 + n')], ['a', 'b']),
  );
  assert.deepEqual(await queryLoopSizes(same.name), [['["2*n+2"]']]);
  const other = await assertUnfoldedKernels(
    makeFusedModel(inputs, [makeHalfKernel('a', '2*n'), makeHalfKernel('b', 'n+3')], ['a', 'b']),
  );
  assert.match(
    other.reasons,
    /was split into 2 kernels, since the kernels have sizes on one axis that are not provably equal/,
  );
});

test('Concats on one axis share the axes, and Concats on different axes split the group', async () => {
  const makeChain = (axis, sizes) => [
    makeUnaryKernel('a', 'Neg', 'x', [2, 'n']),
    makeConcatKernel(
      'b',
      1,
      [2, '2*n'],
      [
        ['a', [2, 'n']],
        ['x', [2, 'n']],
      ],
    ),
    makeConcatKernel('c', axis, sizes, [
      ['b', [2, '2*n']],
      ['b', [2, '2*n']],
    ]),
    makeUnaryKernel('d', 'Abs', 'c', sizes),
  ];
  const shared = await assertUnfoldedKernels(
    makeFusedModel([makeTensor('x', [2, 'n'])], makeChain(-1, [2, '4*n']), ['d']),
    'Abs Concat Concat Kernel Load Neg Output Store',
  );
  assert.deepEqual(await queryLoopSizes(shared.name), [['["2","4*n"]']]);
  const split = await assertUnfoldedKernels(
    makeFusedModel([makeTensor('x', [2, 'n'])], makeChain(0, [4, '2*n']), ['d']),
  );
  assert.deepEqual(await queryLoopSizes(split.name), [['["2","2*n"]'], ['["4","2*n"]']]);
  assert.match(split.reasons, /Concats have different axes/);
});

test('a kernel of lower rank before a Concat is placed by its own extent', async () => {
  const joined = makeConcatKernel(
    'c',
    1,
    [1, 'n+m'],
    [
      ['a', ['n'], { axes: ['z1'] }],
      ['y', [1, 'm']],
    ],
  );
  const source = makeFusedModel(
    [makeTensor('x', ['n']), makeTensor('y', [1, 'm'])],
    [makeUnaryKernel('a', 'Neg', 'x', ['n']), joined],
    ['c'],
  );
  await assertUnfoldedKernels(source, 'Concat Kernel Load Load Neg Output Store');
});

test('control edges survive the removal of the Loads, Stores and Outputs that they connected', async () => {
  const kernels = [
    makeUnaryKernel('a', 'Neg', 'x', [3]),
    makeUnaryKernel('b', 'Tanh', 'x', [3], { after: ['a'] }),
    makeSimpleKernel(
      'c',
      'Add',
      [3],
      [
        ['a', [3]],
        ['b', [3]],
      ],
    ),
  ];
  const source = makeFusedModel([makeTensor('x', [3])], kernels, ['c']);
  const { name } = await assertUnfoldedKernels(source, 'Add Kernel Load Neg Output Store Tanh');
  const edges = `SELECT a.op, b.op FROM edges e JOIN nodes a ON a.graph = e.graph AND a.id = e.src
    JOIN nodes b ON b.graph = e.graph AND b.id = e.dst WHERE e.graph = ? AND kind = 'control'`;
  assert.deepEqual(await server.querySql(edges, name), [['Neg', 'Tanh']]);
});

test('fused graphs in a branch and in a function are unfolded, and a kernel may hold a scalar', async () => {
  const scaled = new KernelBuilder('b', [3]);
  scaled.nodes.push(makeScalar('two', 2));
  scaled.addStore(scaled.addOp('Mul', [scaled.addLoad('a', [3]), 'two']));
  const { inputs, nodes } = makeFusedModel(
    [makeTensor('x', [3])],
    [makeUnaryKernel('a', 'Neg', 'x', [3]), scaled.buildNode()],
    ['b'],
  );
  const called = makeGraph([], [makeNode('called', 'F', ['x'], {}, { domain: 'local' })], ['called']);
  const functions = [makeGraph(['x'], nodes, ['y0'], { name: 'F', domain: 'local' })];
  const source = makeGraph(
    [...inputs, makeTensor('flag', [], 'bool')],
    [makeIfNode('y', 'flag', makeGraph([], nodes, ['y0']), called)],
    ['y'],
    { functions },
  );
  const name = await server.submitGraph(source);
  assert.equal((await server.runPasses(name, 'unfold')).passes[0].stats.unfolded, 2);
  await assertSameBehaviour(
    server,
    name,
    [1, 2, 3, 4].map((seed) => createFeed(source, {}, seed)),
  );
});

// Each modifies the kernel "P" of the example model, whose nodes are a Load, an Abs, a Store and an Output.
const getLoopAttributes = (item) => item.outputs[0].attrs;
const errorCases = [
  [/"abs1" \(Abs\): the tensor has 2 extents but 1 strides/, ({ nodes }) => getLoopAttributes(nodes[1]).strides.pop()],
  [
    /"load0" \(Load\): the axis "q" is unknown/,
    ({ nodes }) => Object.assign(getLoopAttributes(nodes[0]), { axes: ['z0', 'q'] }),
  ],
  [
    /"load0" \(Load\): the tensor has 1 axes but 2 extents/,
    ({ nodes }) => Object.assign(getLoopAttributes(nodes[0]), { axes: ['z0'] }),
  ],
  [
    /"in0" \(Data\): the enclosing Kernel has no input with the index 1/,
    ({ inputs }) => Object.assign(inputs[0], { index: 1 }),
  ],
  [
    /"out0" \(Output\): the enclosing Kernel has no output with the index 3/,
    ({ nodes }) => Object.assign(nodes[3].attrs, { index: 3 }),
  ],
  [/"P" \(Kernel\): the node has 1 outputs, but the body has 0/, ({ nodes }) => Object.assign(nodes[3], { attrs: {} })],
  [/"P" \(Kernel\): the kernel has 2 axes but 1 sizes/, ({ attrs }) => Object.assign(attrs, { sizes: [1] })],
  [/"P" \(Kernel\): the axis "z0" is listed twice/, ({ attrs }) => Object.assign(attrs, { axes: ['z0', 'z0'] })],
  [/"load0" \(Load\): "offset": "1 \+" is not a size/, ({ nodes }) => Object.assign(nodes[0].attrs, { offset: '1 +' })],
  [
    /"load0" \(Load\): "offset": "\(+" is not a size/,
    ({ nodes }) => Object.assign(nodes[0].attrs, { offset: '('.repeat(1e5) }),
  ],
  [
    /"load0" \(Load\): the offset and strides read outside "in0"/,
    ({ nodes }) => Object.assign(nodes[0].attrs, { offset: 1 }),
  ],
  [
    /"load0" \(Load\): the offset and strides read outside "in0"/,
    ({ nodes }) => Object.assign(nodes[0].attrs, { offset: -1 }),
  ],
  [
    /"load0" \(Load\): the extent s0\+2 is outside the axis "z0"/,
    ({ nodes }) => Object.assign(getLoopAttributes(nodes[0]), { extents: ['s0+2', 1] }),
  ],
  [
    /"abs1" \(Abs\): the extent on "z1" is .*, but the inputs give 1/,
    ({ nodes }) => Object.assign(getLoopAttributes(nodes[0]), { extents: ['s0', 1] }),
  ],
  [
    /"store2" \(Store\): the strides do not write each element/,
    ({ nodes }) => Object.assign(getLoopAttributes(nodes[2]), { strides: [0, 1] }),
  ],
  [/"abs1" \(Softmax\): a kernel holds only/, ({ nodes }) => Object.assign(nodes[1], { op: 'Softmax' })],
  [/"abs1" \(Abs\): input 0: a Load must read a buffer/, ({ nodes }) => Object.assign(nodes[1], { inputs: ['in0'] })],
  [/"out0" \(Output\): a buffer needs a shape/, ({ nodes }) => Object.assign(nodes[3], { outputs: ['out0'] })],
  [
    /"in0" \(Data\): "C" has another dtype or shape in the kernel "C"/,
    ({ inputs }) => Object.assign(inputs[0], { shape: ['s1+2*s2', 's0'] }),
  ],
  [
    /"a" \(Data\): the tensor is captured from an outer scope/,
    ({ nodes }) => Object.assign(nodes[0], { inputs: ['a'] }),
  ],
];

test('a malformed kernel is rejected, with the name of the node', async () => {
  for (const [message, corruptNode] of errorCases) {
    const source = JSON.parse(JSON.stringify(makeExampleModel()));
    corruptNode(listKernels(source)[3].graphs.body);
    await server.assertError(400, message, 'PUT', '/v1/graphs/bad', source);
  }
  const assertKernelError = (message, source) => server.assertError(400, message, 'PUT', '/v1/graphs/bad', source);
  const x = [makeTensor('x', [3])];
  await assertKernelError(
    /"k" \(Kernel\): the axis "z0" is unknown/,
    makeFusedModel(x, [makeUnaryKernel('k', 'Neg', 'x', [3])], ['k'], { axes: ['i'] }),
  );
  await assertKernelError(
    /"concat1" \(Concat\): the attribute "axis" must be the index of one of the kernel's/,
    makeFusedModel(x, [makeConcatKernel('k', 1, [3], [['x', [3]]])], ['k']),
  );
  await assertKernelError(
    /"in0" \(Data\): the buffer's dtype or shape differs from that of the operand "x"/,
    makeFusedModel(x, [makeUnaryKernel('k', 'Neg', 'x', [4])], ['k']),
  );
  await assertKernelError(
    /"r" \(Relu\): a fused graph holds only kernels/,
    makeFusedModel(x, [makeNode('r', 'Relu', ['x']), makeUnaryKernel('k', 'Neg', 'r', [3])], ['k']),
  );
  await assertKernelError(
    /"l" \(Load\): the operator is valid only in a kernel/,
    makeGraph(x, [makeNode('l', 'Load', ['x'], {}, { domain: 'passbook' })], ['l']),
  );
});

test('sizes may be written with a decimal point, and the example computes the result in the manual', async () => {
  const clean = readFileSync(join(repositoryRoot, 'examples/fused.json'), 'utf8');
  const withDecimalPoints = clean.replace(/(?<=[ []|"index": )(\d)(?=[\],}])/g, '$1.0');
  assert.notEqual(withDecimalPoints, clean);
  const [a, b] = [await server.submitGraph(clean), await server.submitGraph(withDecimalPoints)];
  assert.equal(String(await server.exportGraph(b, 'json')), String(await server.exportGraph(a, 'json')));
  const feed = createFeed(JSON.parse(clean));
  const computeTanh = (row, column) => Math.tanh(feed.x.data[3 * row + column]);
  const data = feed.x.data.map(
    (_, index) => computeTanh(index % 3, Math.floor(index / 3)) - computeTanh(2, Math.floor(index / 3)),
  );
  await server.runPasses(a, 'unfold');
  await assertKernelOutputs(server, a, feed, symbols, { y: { type: 'float32', dims: [3, 3], data } });
});

test('a symbol that denotes two sizes in one fused graph is rejected', async () => {
  const source = makeFusedModel(
    [makeTensor('x', [3]), makeTensor('y', [4])],
    [makeUnaryKernel('a', 'Neg', 'x', ['n']), makeUnaryKernel('b', 'Neg', 'y', ['n'])],
    ['a', 'b'],
  );
  const name = await server.submitGraph(source);
  await server.assertError(
    422,
    /"fused" \(Kernel\): the declared dtypes or sizes of the kernel's buffers do not match/,
    'POST',
    `/v1/graphs/${name}/passes`,
    { passes: ['unfold'] },
  );
});

test('an export rejects a kernel that ONNX cannot express, and names the node', async () => {
  const makeSlicedModel = (offset) =>
    makeFusedModel(
      [makeTensor('x', ['n'])],
      [makeSimpleKernel('k', 'Neg', [2], [['x', ['n'], { extents: [2], offset }]])],
      ['k'],
    );
  const assertKernelError = async (message, source) =>
    server.assertError(422, message, 'GET', `/v1/graphs/${await server.submitGraph(source)}/export?format=onnx`);
  await assertKernelError(/"k" \(Kernel\): node "load0" \(Load\): .*Range, which needs opset 11/, {
    ...makeSlicedModel(1),
    opset: 10,
  });
  await assertKernelError(/"load0" \(Load\): .*the size m does not follow from the shapes/, makeSlicedModel('m'));
  for (const offset of ['n-2', 'min(n-2,1)', 'max(n-5,0)', '(n-4)//2+1'])
    await assertUnfoldedKernels({ ...makeSlicedModel(offset), opset: 11 });
});

test("an export reads a buffer by its memory layout, regardless of the tensor's shape", async () => {
  const kernel = makeSimpleKernel('k', 'Neg', [3, 2], [['t', [3, 2], { strides: [1, 3] }]]);
  const source = makeGraph([makeTensor('x', [2, 3])], [makeNode('t', 'Abs', ['x']), kernel], ['k']);
  const feed = createFeed(source);
  const [{ k }] = await runModel(await server.exportGraph(await server.submitGraph(source)), feed);
  assert.deepEqual([k.dims, [...k.data]], [[3, 2], [0, 3, 1, 4, 2, 5].map((i) => -Math.abs(feed.x.data[i]))]);
});
