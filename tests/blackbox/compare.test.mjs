import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { test as anyTest } from 'node:test';
import { makeTransformer } from '../bench/models.mjs';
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
import { createRandomGraph, listSeeds } from '../support/random-graph.mjs';
import { startSharedServer, startTestServer, waitUntil } from '../support/server.mjs';
import { runtimeSkipReason } from '../support/tools.mjs';

const server = startSharedServer();
const defineRuntimeTest = (name, body) => anyTest(name, { skip: runtimeSkipReason }, body);
const x = makeTensor('x', ['batch', 4]);
const postGraphRequest = (name, route, body = {}) => server.requestJson('POST', `/v1/graphs/${name}/${route}`, body);

async function submitVersions(first, ...later) {
  const name = await server.submitGraph(first);
  for (const source of later) await server.submitGraph(source, name);
  return name;
}

const compareGraphs = async (from, to, settings) =>
  postGraphRequest(await submitVersions(from, to), 'compare', settings);
const makeUnaryGraph = (op, input = x, attrs) => makeGraph([input], [makeNode('y', op, [input.name], attrs)], ['y']);
// n0 = ops[0](x), n1 = ops[1](n0), and so on.
const makeChain = (ops) =>
  makeGraph(
    [x],
    [
      ...ops.map((op, i) => makeNode(`n${i}`, op, [i ? `n${i - 1}` : 'x'])),
      makeNode('y', 'Identity', [`n${ops.length - 1}`]),
    ],
    [makeTensor('y', ['batch', 4])],
  );
const makeReplacePass = (select, op) => ({
  name: 'edit',
  params: { steps: [{ do: 'replace', select, nodes: { op } }] },
});
const makeShiftedGraph = (values) =>
  makeGraph([x], [makeConstant('c', values, [4]), makeNode('y', 'Add', ['x', 'c'])], ['y']);

defineRuntimeTest('correct rewrites compare equal, at several sizes', async () => {
  for (const source of [makeTransformer(100, 8), ...listSeeds(8).map((seed) => createRandomGraph(seed))]) {
    const name = await server.submitGraph(source);
    await server.runPasses(name, 'simplify', 'fuse');
    const response = await postGraphRequest(name, 'compare', { from: 1 });
    assert.equal(response.verdict, 'equal', `${name}: ${response.reason}`);
  }
  const response = await compareGraphs(makeChain(['Neg', 'Neg']), makeChain(['Identity']));
  assert.deepEqual(response.samples, [{ batch: 2 }, { batch: 1 }, { batch: 3 }]);
  assert.deepEqual(response.outputs, [
    {
      name: 'y',
      equal: true,
      error: 0,
      absolute_error: 0,
      elements: 24,
      relative_l2_error: 0,
      cosine_similarity: 1,
      top1_agreement: 1,
    },
  ]);
});

defineRuntimeTest('a difference is reported with its error and the first tensor that causes it', async () => {
  // n0 differs too, but n1 does not.
  const name = await submitVersions(
    makeChain(['Identity', 'Abs', 'Sin', 'Exp']),
    makeChain(['Neg', 'Abs', 'Cos', 'Exp']),
  );
  const response = await postGraphRequest(name, 'compare', { inputs: { x: [[0, 0, 0, 1]] } });
  assert.deepEqual([response.equal, response.verdict], [false, 'different']);
  assert.ok(Math.abs(response.outputs[0].absolute_error - (Math.E - 1)) < 1e-6);
  const [[id]] = await server.querySql("SELECT id FROM nodes WHERE graph = ? AND name = 'n2'", name);
  const { name: first, op, node: nodeId, expected, actual } = response.first_divergence;
  assert.deepEqual([first, op, nodeId, expected, actual], ['n2', 'Cos', id, 0, 1]);
  await server.runPasses(name, 'partition');
  assert.equal((await postGraphRequest(name, 'compare', { from: 1 })).first_divergence.name, 'n2');
});

defineRuntimeTest('the same seed gives the same result, and a different seed a different result', async () => {
  const name = await submitVersions(makeUnaryGraph('Sin'), makeUnaryGraph('Cos'));
  const [a, b, c] = await Promise.all([7, 7, 8].map((seed) => postGraphRequest(name, 'compare', { seed })));
  assert.deepEqual(a, b);
  assert.notDeepEqual(a.outputs, c.outputs);
});

defineRuntimeTest('errors are relative, and are detected for very large and very small values', async () => {
  const makeScaledGraph = (factor) =>
    makeGraph([x], [makeScalar('c', factor), makeNode('y', 'Mul', ['x', 'c'])], ['y']);
  assert.equal((await compareGraphs(makeScaledGraph(1e-12), makeScaledGraph(1.01e-12))).equal, false);
  assert.equal((await compareGraphs(makeScaledGraph(1e12), makeScaledGraph(1.00001e12))).equal, true);
  assert.equal((await compareGraphs(makeScaledGraph(1), makeScaledGraph(1.01), { tolerance: 0.02 })).equal, true);
  assert.equal((await compareGraphs(makeScaledGraph(1), makeScaledGraph(1.00001), { tolerance: 0 })).equal, false);
  assert.equal(
    (await compareGraphs(makeShiftedGraph([-3e38, -3e38, 0, 0]), makeShiftedGraph([-3e38, -3e38, 0, 0.01]))).equal,
    false,
  );
  // A saturated sigmoid gives 0 or a small multiple of 2^-25, depending on rounding.
  const makeSaturatedGraph = (shift) =>
    makeGraph([x], [makeScalar('c', shift), makeNode('a', 'Add', ['x', 'c']), makeNode('y', 'Sigmoid', ['a'])], ['y']);
  assert.equal(
    (await compareGraphs(makeSaturatedGraph(-15), makeSaturatedGraph(-15.00001), { sizes: { batch: 99 } })).equal,
    true,
  );
});

defineRuntimeTest('NaNs never count as a match', async () => {
  const logarithm = await compareGraphs(makeUnaryGraph('Log'), makeUnaryGraph('Log'));
  assert.deepEqual([logarithm.equal, logarithm.outputs[0].not_finite], [true, undefined]);
  const partlyNan = await compareGraphs(makeShiftedGraph(['nan', 1, 1, 1]), makeShiftedGraph(['nan', 1, 1, 1]));
  assert.deepEqual([partlyNan.equal, partlyNan.outputs[0].not_finite], [true, 6]);
  const newNan = await compareGraphs(makeShiftedGraph([0, 1, 1, 1]), makeShiftedGraph(['nan', 1, 1, 1]), {
    tolerance: 1e30,
  });
  assert.deepEqual([newNan.equal, newNan.outputs[0].error, newNan.outputs[0].actual], [false, 'inf', 'nan']);
  const all = await compareGraphs(makeUnaryGraph('Log'), makeUnaryGraph('Sqrt'), { inputs: { x: [[-1, -2, -3, -4]] } });
  assert.deepEqual([all.equal, all.verdict], [false, 'inconclusive']);
});

defineRuntimeTest('outputs that are all empty never count as a match', async () => {
  const makeCompressGraph = (op) =>
    makeGraph(
      [makeTensor('x', [4])],
      [
        makeScalar('t', 5),
        makeNode('m', 'Greater', ['x', 't']),
        makeNode('k', 'Compress', ['x', 'm']),
        makeNode('y', op, ['k']),
      ],
      ['y'],
    );
  const getVerdict = async (settings) =>
    (await compareGraphs(makeCompressGraph('Relu'), makeCompressGraph('Neg'), settings)).verdict;
  assert.deepEqual(
    [await getVerdict(), await getVerdict({ inputs: { x: [1, 2, 6, 7] } })],
    ['inconclusive', 'different'],
  );
});

defineRuntimeTest('shapes, integers, strings and sequences are compared exactly', async () => {
  assert.match(
    (await compareGraphs(makeUnaryGraph('Identity'), makeUnaryGraph('Transpose'))).outputs[0].mismatch,
    /float32\[4,2\], not float32\[2,4\]/,
  );
  const makeInt64AddGraph = (value) =>
    makeGraph(
      [makeTensor('i', [2], 'int64')],
      [makeInt64Vector('c', [2 ** 40, value]), makeNode('y', 'Add', ['i', 'c'])],
      ['y'],
    );
  assert.equal(
    (await compareGraphs(makeInt64AddGraph(2 ** 40), makeInt64AddGraph(2 ** 40 + 1), { tolerance: 1 })).equal,
    false,
  );
  const makeStringNormalizerGraph = (action) =>
    makeUnaryGraph('StringNormalizer', makeTensor('s', [2], 'string'), { case_change_action: action, locale: 'C' });
  const setOutputType = (source, type) => ({ ...source, outputs: [{ name: 'y', type }] });
  const makeStringOutputGraph = (action) => ({
    ...makeStringNormalizerGraph(action),
    outputs: [makeTensor('y', [2], 'string')],
  });
  assert.equal((await compareGraphs(makeStringOutputGraph('NONE'), makeStringOutputGraph('LOWER'))).verdict, 'equal');
  assert.equal(
    (await compareGraphs(makeStringOutputGraph('NONE'), makeStringOutputGraph('LOWER'), { inputs: { s: ['a', 'B'] } }))
      .verdict,
    'different',
  );
  const sequence = { kind: 'sequence', element: { kind: 'tensor', dtype: 'float32', shape: [2] } };
  const [same, shorter] = ['Identity', 'SequenceErase'].map((op) =>
    setOutputType(makeUnaryGraph(op, { name: 's', type: sequence }), sequence),
  );
  assert.equal((await compareGraphs(same, same)).outputs[0].elements, 18);
  assert.match((await compareGraphs(same, shorter)).reason, /2 tensors, not 3/);
});

defineRuntimeTest('a changed interface is a difference, and pinned sizes are not', async () => {
  const nodes = [makeNode('a', 'Sin', ['x']), makeNode('b', 'Cos', ['x'])];
  const both = makeGraph([x], nodes, ['a', 'b']);
  for (const [changed, changes] of [
    [makeGraph([x], nodes, ['a']), ['the output "b" was removed']],
    [makeGraph([x], nodes, ['b', 'a']), ['the outputs are in a different order']],
    [makeGraph([x, makeTensor('z', [1])], nodes, ['a', 'b']), ['the input "z" was added']],
    [makeGraph([makeTensor('x', ['batch', 4], 'float16')], nodes, ['a', 'b']), ['the input "x" has a different type']],
    [makeUnaryGraph('Sin'), ['the output "a" was removed', 'the output "b" was removed', 'the output "y" was added']],
  ]) {
    const response = await compareGraphs(both, changed);
    assert.deepEqual([response.verdict, response.interface], ['different', changes]);
  }
  assert.equal(
    (await compareGraphs(both, makeGraph([makeTensor('x', [5, 4])], nodes, ['a', 'b']))).outputs[0].elements,
    60,
  );
});

defineRuntimeTest('identical random operators generate the same numbers in both versions', async () => {
  const makeNondeterministicGraph = (op, second = 's') =>
    makeGraph(
      [x],
      [
        makeNode('r', 'RandomUniformLike', ['x']),
        ...(second === 's' ? [makeNode('s', 'RandomUniformLike', ['x'])] : []),
        makeNode('l', 'Log', ['x']),
        makeNode('d', op, ['r', second]),
        makeNode('y', 'Add', ['d', 'l']),
      ],
      ['y'],
    );
  const name = await submitVersions(
    makeNondeterministicGraph('Add'),
    makeNondeterministicGraph('Sum'),
    makeNondeterministicGraph('Sub'),
    makeNondeterministicGraph('Add', 'r'),
  );
  const responses = await Promise.all([2, 3, 4].map((to) => postGraphRequest(name, 'compare', { from: 1, to })));
  assert.deepEqual(
    responses.map(({ verdict }) => verdict),
    ['equal', 'different', 'inconclusive'],
  );
  assert.equal(responses[0].random_nodes, 2);
});

defineRuntimeTest(
  'seeded inputs are valid for token tables, masks and related sizes, and cover both branches',
  async () => {
    const makeDecoderGraph = (last) =>
      makeGraph(
        [
          makeTensor('ids', ['batch', 'new'], 'int64'),
          makeTensor('mask', ['batch', 'total']),
          makeTensor('cache', ['batch', 'past']),
        ],
        [
          makeConstant('table', [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, last], [12]),
          makeNode('narrow', 'Cast', ['ids'], { to: 6 }),
          makeNode('tokens', 'Gather', ['table', 'narrow']),
          makeNode('all', 'Concat', ['cache', 'tokens'], { axis: 1 }),
          makeNode('y', 'Mul', ['all', 'mask']),
        ],
        ['y'],
      );
    const response = await compareGraphs(makeDecoderGraph(1), makeDecoderGraph(2));
    assert.equal(response.first_divergence.name, 'tokens');
    for (const sizes of response.samples) assert.equal(sizes.total, sizes.new + sizes.past);

    const makeBranch = (op) => makeGraph([], [makeNode(`${op}_x`, op, ['x'])], [`${op}_x`]);
    const makeConditionalGraph = (thenOp, elseOp) =>
      makeGraph(
        [x, makeTensor('rate', [], 'int64')],
        [
          makeScalar('usual', 16000, 'int64'),
          makeNode('c', 'Equal', ['rate', 'usual']),
          makeIfNode('y', 'c', makeBranch(thenOp), makeBranch(elseOp)),
        ],
        ['y'],
      );
    for (const other of [makeConditionalGraph('Abs', 'Cos'), makeConditionalGraph('Sin', 'Abs')])
      assert.equal((await compareGraphs(makeConditionalGraph('Sin', 'Cos'), other)).verdict, 'different');
  },
);

defineRuntimeTest('a sharded version runs with its ranks merged, and a plan in the executor', async () => {
  const source = makeGraph(
    [makeTensor('x', [4, 8])],
    [makeWeights('w', [8, 8]), makeNode('p', 'MatMul', ['x', 'w']), makeNode('y', 'Relu', ['p'])],
    ['y'],
  );
  const [sharded, lowered] = [await server.submitGraph(source), await server.submitGraph(source)];
  await postGraphRequest(sharded, 'passes', { passes: [{ name: 'shard', params: { devices: 2 } }], verify: true });
  assert.match(await server.listOperators(sharded), /AllGather/);
  await server.runPasses(sharded, makeReplacePass('y*', 'Tanh'));
  assert.equal((await postGraphRequest(sharded, 'bisect')).first_bad, 3);
  await server.runPasses(lowered, 'lower');
  assert.equal((await postGraphRequest(lowered, 'compare')).verdict, 'equal');
});

const unknown = makeGraph([x], [makeNode('y', 'Own', ['x'], {}, { domain: 'my' })], [makeTensor('y', ['batch', 4])]);

defineRuntimeTest('a version that cannot run is reported, also when compared with itself', async () => {
  const name = await submitVersions(makeUnaryGraph('Relu'), unknown);
  for (const [from, to] of [
    [1, 2],
    [2, 1],
    [2, 2],
  ]) {
    const response = await postGraphRequest(name, 'compare', { from, to });
    assert.deepEqual([response.equal, response.verdict], [false, 'unrunnable']);
    assert.match(response.reason, /^version 2 cannot be run: .*Own/);
  }
  const fixedSizeGraph = makeGraph(
    [makeTensor('x', ['n'])],
    [makeInt64Vector('shape', [1001]), makeNode('y', 'Reshape', ['x', 'shape'])],
    ['y'],
  );
  assert.match((await compareGraphs(fixedSizeGraph, fixedSizeGraph)).reason, /give "inputs" or "sizes"/);
  assert.equal((await compareGraphs(fixedSizeGraph, fixedSizeGraph, { sizes: { n: 1001 } })).equal, true);
});

const longRunRequest = makeGraph(
  [x],
  [
    makeScalar('trips', 2 ** 50, 'int64'),
    makeScalar('yes', true, 'bool'),
    makeNode(
      'y',
      'Loop',
      ['trips', 'yes', 'x'],
      {},
      {
        graphs: {
          body: makeGraph(
            [makeTensor('i', [], 'int64'), makeTensor('go', [], 'bool'), makeTensor('v', ['batch', 4])],
            [makeNode('again', 'Identity', ['go']), makeNode('w', 'Sin', ['v'])],
            [makeTensor('again', [], 'bool'), makeTensor('w', ['batch', 4])],
          ),
        },
      },
    ),
  ],
  ['y'],
);

defineRuntimeTest('a model is terminated at the time limit and at the memory limit', async () => {
  assert.match(
    (await compareGraphs(makeUnaryGraph('Sin'), longRunRequest, { timeout_ms: 1500 })).reason,
    /^version 2 .* time limit of 1500 ms/,
  );
  const greedy = makeGraph(
    [x],
    [
      makeInt64Vector('shape', [1 << 25, 1, 4]),
      makeNode('e', 'Expand', ['x', 'shape']),
      makeInt64Vector('axes', [0]),
      makeNode('y', 'ReduceMax', ['e', 'axes'], { keepdims: 0 }),
    ],
    ['y'],
  );
  assert.match(
    (await compareGraphs(makeUnaryGraph('Identity'), greedy, { memory_mb: 300 })).reason,
    /^version 2 cannot be run/,
  );
});

defineRuntimeTest('invalid settings are rejected, and the error names them', async () => {
  const path = `/v1/graphs/${await server.submitGraph(makeUnaryGraph('Sin'))}`;
  for (const [status, detail, body] of [
    [404, /not 9/, { to: 9 }],
    [400, /unknown input "z"/, { inputs: { z: [1] } }],
    [
      400,
      /input "x": the supplied tensor is float32\[1\], but the model takes float32\[batch,4\]/,
      { inputs: { x: [1] } },
    ],
    [
      400,
      /input "x": the supplied tensor is int8/,
      { inputs: { x: { dtype: 'int8', shape: [1, 4], values: [1, 2, 3, 4] } } },
    ],
    [
      400,
      /rows of the supplied tensor differ/,
      {
        inputs: {
          x: [
            [1, 2, 3, 4],
            [1, 2, 3],
            [1, 2, 3, 4, 5],
          ],
        },
      },
    ],
    [400, /did you mean "batch"/, { sizes: { bach: 1 } }],
    [400, /"batch" must be an integer/, { sizes: { batch: -1 } }],
    [400, /"inputs" must be an object/, { inputs: [] }],
    [400, /"tolerance"/, { tolerance: -1 }],
    [400, /"samples" must be from 1/, { samples: 0 }],
    [400, /"memory_mb" must be from/, { memory_mb: 1 << 30 }],
  ])
    for (const route of ['compare', 'bisect'])
      await server.assertError(status, detail, 'POST', `${path}/${route}`, body);
});

// Version i + 1 is equivalent to version 1, with different nodes.
const makeEquivalentChain = (i, op = 'Sin') => makeChain([op, ...Array(i).fill('Identity')]);

defineRuntimeTest('bisect finds an incorrect version at any index, in few runs', async () => {
  for (const badVersion of [2, 7, 12]) {
    const name = await submitVersions(
      ...Array.from({ length: 12 }, (_, i) => makeEquivalentChain(i, i + 1 < badVersion ? 'Sin' : 'Cos')),
    );
    const response = await postGraphRequest(name, 'bisect');
    assert.deepEqual(
      [response.first_bad, response.last_good, response.culprit.pass],
      [badVersion, badVersion - 1, 'submit'],
    );
    assert.equal(response.first_divergence.name, 'n0');
    assert.ok(response.tried <= 5);
    assert.equal((await postGraphRequest(name, 'bisect', { from: badVersion })).first_bad, null);
  }
});

defineRuntimeTest('bisect skips versions that cannot run, unless that is the regression', async () => {
  const name = await submitVersions(
    makeEquivalentChain(0),
    makeEquivalentChain(1),
    longRunRequest,
    makeEquivalentChain(2),
    unknown,
    makeEquivalentChain(3, 'Cos'),
    unknown,
  );
  const bisection = await postGraphRequest(name, 'bisect', { to: 6, timeout_ms: 1500 });
  assert.deepEqual(
    [bisection.first_bad, bisection.last_good, bisection.skipped, bisection.verdict],
    [6, 4, [5], 'different'],
  );
  const invalid = await postGraphRequest(name, 'bisect', { from: 4, to: 5 });
  assert.deepEqual([invalid.first_bad, invalid.verdict], [5, 'unrunnable']);
  await server.assertError(422, /version 5 cannot be run/, 'POST', `/v1/graphs/${name}/bisect`, { from: 5 });
  const allNanName = await submitVersions(makeUnaryGraph('Log'), makeUnaryGraph('Sqrt'));
  await server.assertError(422, /no finite value/, 'POST', `/v1/graphs/${allNanName}/bisect`, {
    inputs: { x: [[-1, -1, -1, -1]] },
  });
  await server.assertError(400, /not be after/, 'POST', `/v1/graphs/${name}/bisect`, { from: 2, to: 1 });
});

defineRuntimeTest('a run with "verify" is stored only if the outputs match', async () => {
  const name = await server.submitGraph(makeChain(['Identity', 'Sin', 'Exp']));
  const path = `/v1/graphs/${name}/passes`;
  const incorrectPasses = ['eliminate-identity', makeReplacePass('n1', 'Cos')];
  await server.assertError(422, /nothing was stored: the output "y".* diverges is "n1"/, 'POST', path, {
    passes: incorrectPasses,
    verify: true,
  });
  assert.deepEqual(await server.querySql('SELECT status FROM runs WHERE graph = ?', name), [['committed'], ['failed']]);
  await server.assertError(400, /"verify"/, 'POST', path, { passes: incorrectPasses, verify: 1 });
  const { version, run, verification } = await postGraphRequest(name, 'passes', {
    passes: ['simplify', 'partition'],
    verify: true,
  });
  assert.deepEqual([version, verification.equal], [3, true]);
  assert.deepEqual(
    (await server.requestJson('GET', `/v1/runs/${run}`)).report.verification.outputs,
    verification.outputs,
  );
  await postGraphRequest(name, 'passes', {
    passes: ['inline', makeReplacePass('n1', 'Cos')],
    verify: { tolerance: 100 },
  });
  const opaque = `/v1/graphs/${await server.submitGraph(unknown)}/passes`;
  await server.assertError(422, /version 1 cannot be run/, 'POST', opaque, { passes: ['partition'], verify: true });
});

defineRuntimeTest('a verification can be cancelled', async () => {
  const name = await server.submitGraph(longRunRequest);
  const body = { passes: ['partition'], verify: true };
  const { run } = await server.requestJson('POST', `/v1/graphs/${name}/passes`, body, { Prefer: 'respond-async' });
  await server.requestJson('POST', `/v1/runs/${run}/cancel`);
  await waitUntil(async () => (await server.requestJson('GET', `/v1/runs/${run}`)).status === 'cancelled');
});

// Encodes the format of numpy.save.
function encodeNpy(header, values) {
  const text = `${header}\n`;
  return Buffer.concat([
    Buffer.from('\x93NUMPY\x01\x00', 'latin1'),
    Buffer.of(text.length, 0),
    Buffer.from(text),
    Buffer.from(values.buffer),
  ]);
}

defineRuntimeTest(
  'the command line accepts JSON and NumPy inputs, and its exit status distinguishes equal, different and unknown',
  async () => {
    const name = await submitVersions(makeUnaryGraph('Relu'), makeUnaryGraph('Abs'), unknown);
    const getExitStatus = (...args) => server.runCli(...args, '--url', server.url).status;
    const saveFile = (file, contents) => writeFileSync(join(server.directory, file), contents);
    const saveNpzArchive = (header, values) => {
      saveFile('x.npy', encodeNpy(header, values));
      saveFile('x.npz', execFileSync('zip', ['-q', '-', 'x.npy'], { cwd: server.directory }));
      return server.runCli('compare', name, '--to', '2', '--inputs', 'x.npz');
    };
    const header = "{'descr': '<f4', 'fortran_order': False, 'shape': (1, 4), }";
    saveFile('x.json', '\ufeff{"x": [[1, 2, 3, 4]]}\r\n');
    assert.equal(getExitStatus('compare', name, '--to', '2', '--inputs', 'x.json'), 0);
    assert.equal(saveNpzArchive(header, Float32Array.of(1, 2, 3, 4)).status, 0);
    assert.equal(saveNpzArchive(header, Float32Array.of(1, 2, 3, -4)).status, 1);
    assert.match(saveNpzArchive(header, Float32Array.of(1, 2, 3)).stderr, /input "x"/);
    assert.match(saveNpzArchive(header.replace('<', '>'), new Float32Array(4)).stderr, /little-endian/);
    assert.deepEqual(
      [getExitStatus('compare', name), getExitStatus('bisect', name), getExitStatus('bisect', name, '--to', '1')],
      [2, 1, 0],
    );
    await postGraphRequest(name, 'fork', { name: `${name}-copy`, version: 1 });
    assert.equal(getExitStatus('compare', name, '--from', '1', '--other', `${name}-copy`), 0);
  },
);

function saveNpz(header, values) {
  writeFileSync(join(server.directory, 'x.npy'), encodeNpy(header, values));
  execFileSync('zip', ['-q0', 'saved.npz', 'x.npy'], { cwd: server.directory });
  return 'saved.npz';
}

defineRuntimeTest('an array in Fortran order is read by its indices', async () => {
  const input = makeTensor('x', [2, 3]);
  const name = await submitVersions(makeUnaryGraph('Relu', input), makeUnaryGraph('Abs', input));
  const path = saveNpz(
    "{'descr': '<f4', 'fortran_order': True, 'shape': (2, 3), }",
    Float32Array.of(0, -7, 0, 0, 0, 0),
  );
  const { stdout } = server.runCli('compare', name, '--inputs', path, '--url', server.url, '--json');
  const [{ index, actual }] = JSON.parse(stdout).outputs;
  assert.deepEqual({ index, actual }, { index: 3, actual: 7 });
});

defineRuntimeTest('an image of 800x1333 is accepted as an input, and a run records only its digest', async () => {
  const input = makeTensor('x', [1, 3, 'height', 'width']);
  const name = await submitVersions(makeUnaryGraph('Relu', input), makeUnaryGraph('Abs', input));
  const pixels = new Float32Array(3 * 800 * 1333).fill(0.5);
  const path = saveNpz("{'descr': '<f4', 'fortran_order': False, 'shape': (1, 3, 800, 1333), }", pixels);
  const runCommand = (...args) => server.runCli(...args, '--inputs', path, '--url', server.url, '--json');
  assert.equal(JSON.parse(runCommand('compare', name).stdout).outputs[0].elements, pixels.length);
  assert.equal(runCommand('run-pass', name, '-p', 'partition', '--verify').status, 0);
  const [[request]] = await server.querySql('SELECT request FROM runs WHERE graph = ? ORDER BY id DESC LIMIT 1', name);
  assert.match(request, /"verify":\{"inputs_sha256":"[0-9a-f]{64}"\}/);
});

anyTest('a request with inputs has limits of its own', async () => {
  const path = `/v1/graphs/${await server.submitGraph(makeUnaryGraph('Relu'))}`;
  await server.assertError(413, /limit of 256 MiB/, 'POST', `${path}/compare`, undefined, {
    'Content-Length': 257 << 20,
  });
  await server.assertError(413, /16000000 JSON values/, 'POST', `${path}/compare`, `{"inputs":${'['.repeat(17 << 20)}`);
  await server.assertError(413, /limit of 16 MiB/, 'POST', `${path}/passes`, {
    passes: ['dce'],
    message: 'x'.repeat(17 << 20),
  });
});

defineRuntimeTest('element types above 23 keep their identity', async () => {
  // A model of each type is compared with a float32 one, so that the mismatch names the type that was read.
  const input = makeTensor('x', [8]);
  const makeCastGraph = (to) => ({ ...makeUnaryGraph('Cast', input, { to }), opset: 25 });
  for (const [to, dtype] of [
    [24, 'float8e8m0'],
    [25, 'uint2'],
    [26, 'int2'],
  ]) {
    const { outputs } = await compareGraphs(makeCastGraph(1), makeCastGraph(to));
    assert.equal(outputs[0].mismatch, `${dtype}[8], not float32[8]`);
    const widen = { ...makeUnaryGraph('Cast', { ...input, dtype }, { to: 1 }), opset: 25 };
    const data = Buffer.alloc(to === 24 ? 8 : 2, 0x7f).toString('base64');
    assert.equal((await compareGraphs(widen, widen, { inputs: { x: { dtype, shape: [8], data } } })).verdict, 'equal');
  }
});

anyTest('without the library, the error says how to get it', async (t) => {
  const testServer = await startTestServer(t, { env: { PASSBOOK_ONNXRUNTIME: 'no-such-library.so' } });
  const path = `/v1/graphs/${await testServer.submitGraph(makeGraph([x], [makeWeights('w', [4]), makeNode('y', 'Add', ['x', 'w'])], ['y']))}`;
  await testServer.assertError(422, /no-such-library.*PASSBOOK_ONNXRUNTIME/, 'POST', `${path}/compare`, {});
  await testServer.assertError(422, /no-such-library.*PASSBOOK_ONNXRUNTIME/, 'POST', `${path}/passes`, {
    passes: ['partition'],
    verify: true,
  });
});
