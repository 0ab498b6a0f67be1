// The subcommand `compile` and the format "c": their files, their errors, and the checks of a compiled kernel.
import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { existsSync, mkdirSync, readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { test } from 'node:test';
import {
  compiledSkipReason,
  compileGraph,
  createTensor,
  getOutputs,
  runCompileCommand,
  runCompiledTasks,
  WARNING_FLAGS,
} from '../support/compiled.mjs';
import { makeGraph, makeIfNode, makeNode, makeScalar, makeTensor, makeWeights } from '../support/graphs.mjs';
import { KernelBuilder, makeFusedModel, makeSimpleKernel } from '../support/kernels.mjs';
import { decodeModel } from '../support/onnx.mjs';
import { makeDecoderFeed, makeOptimumDecoder } from '../support/optimum-decoder.mjs';
import { assertSameOutputs, createFeed, runModel } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const options = { skip: compiledSkipReason };
const FAST_FLAGS = `-O0 ${WARNING_FLAGS}`;

const makeUnaryKernel = (name, op, source, size = 'n') => makeSimpleKernel(name, op, [size], [[source, [size]]]);
const makeUnaryModel = (op) => makeGraph([makeTensor('x', ['n'])], [makeUnaryKernel('y', op, 'x')], ['y']);

async function exportMember(graph, name) {
  return execFileSync('tar', ['xO', name], { input: await server.exportGraph(graph, 'c') });
}

test('a model runs with its library and without it, and refuses another', options, async () => {
  // Kernels in the main graph, in a branch and in a fused graph.
  const fused = makeFusedModel([makeTensor('x', ['n'])], [makeUnaryKernel('inner', 'Abs', 'x')], ['inner']).nodes[0];
  const [thenBranch, elseBranch] = ['Tanh', 'Neg'].map((op) => makeGraph([], [makeUnaryKernel(op, op, 'y0')], [op]));
  const source = makeGraph(
    [makeTensor('x', ['n']), makeTensor('condition', [], 'bool')],
    [fused, makeIfNode('branch', 'condition', thenBranch, elseBranch), makeUnaryKernel('y', 'Tanh', 'branch', 'm')],
    ['y'],
  );
  const name = await server.submitGraph(source);
  const { model, library, stdout } = compileGraph(server, name, FAST_FLAGS);
  assert.equal(stdout, 'kernels: 4\ndistinct: 3\n');
  assert.deepEqual(readdirSync(dirname(model)), ['kernels.c', 'kernels.so', 'model.onnx']);
  const feeds = [0, 1].map((condition) => {
    const feed = createFeed(source, { n: 19 });
    feed.condition.data[0] = condition;
    return feed;
  });
  const other = compileGraph(server, await server.submitGraph(makeUnaryModel('Tanh')), FAST_FLAGS);
  const [compiled, functions, [refused]] = runCompiledTasks([
    { model, library, feeds, optimize: true },
    { model, feeds },
    { model, library: other.library, feeds, optimize: true },
  ]);
  for (const [i, expected] of (await runModel(await server.exportGraph(name), ...feeds)).entries())
    for (const results of [compiled, functions]) assertSameOutputs(getOutputs(results[i]), expected);
  assert.match(refused.error, /the kernel library belongs to another model: its id is [0-9a-f]{32}, and the model/);
});

function makeCheckedModel() {
  const kernel = new KernelBuilder('y', ['n']);
  const row = kernel.addLoad('x', ['m', 4], { extents: ['n'], strides: [1], offset: 2 });
  const scale = kernel.addLoad('scale', ['p']);
  const [indices, divisors] = ['indices', 'divisors'].map((input) => kernel.addLoad(input, ['n']));
  for (const input of kernel.inputs.slice(2)) input.dtype = 'int64';
  const quotients = kernel.addOp('Div', [indices, divisors], { dtype: 'int64' });
  const attrs = { index_size: 'p', index_stride: 1 };
  kernel.addStore(kernel.addOp('IndexedLoad', ['in1', quotients], { strides: [0], attrs }));
  kernel.addStore(kernel.addOp('Mul', [row, scale], { extents: ['broadcast(n,p)'] }));
  const inputs = [makeTensor('x', ['a', 'b']), makeTensor('scale', ['c'])];
  inputs.push(makeTensor('indices', ['d'], 'int64'), makeTensor('divisors', ['e'], 'int64'));
  return makeGraph(inputs, [kernel.buildNode()], kernel.outputs);
}

test('a kernel returns an error for shapes and indices that it cannot process', options, async () => {
  const createIntegers = (...values) => createTensor('int64', values);
  const createMatrix = (...dims) => createTensor('float32', [...Array(dims[0] * dims[1]).keys()], dims);
  const valid = {
    x: createMatrix(2, 4),
    scale: createTensor('float32', [10, 20, 30]),
    indices: createIntegers(4, -3, 0),
    divisors: createIntegers(2, 1, 1),
  };
  const cases = [
    [{ x: createMatrix(2, 5) }, /input 0 has the shape \[2,5\]; expected \[2,4\]/],
    [{ x: createMatrix(1, 4) }, /a Load reads the elements 2 to 4 of input 0, which has 4/],
    [{ divisors: createIntegers(1, 1) }, /input 3 has the shape \[2\]; expected \[3\]/],
    [{ scale: createTensor('float32', [1, 2]) }, /the size [23] cannot be broadcast to [23]/],
    [{ indices: createIntegers(6, 0, 0) }, /the index 3 is out of bounds for an axis of size 3/],
    [{ indices: createIntegers(0, -4, 0) }, /the index -4 is out of bounds for an axis of size 3/],
    [{ divisors: createIntegers(2, 0, 1) }, /integer division by zero/],
  ];
  const { model, library } = compileGraph(server, await server.submitGraph(makeCheckedModel()), FAST_FLAGS);
  const feeds = [...cases.map(([changes]) => ({ ...valid, ...changes })), valid];
  const [results] = runCompiledTasks([{ model, library, feeds }]);
  for (const [i, [, message]] of cases.entries()) assert.match(results[i].error, message);
  const outputs = Object.values(getOutputs(results.at(-1))).map(({ data }) => [...data]);
  assert.deepEqual(outputs, [
    [30, 10, 10],
    [20, 60, 120],
  ]);
});

test('equal kernels share their code and their function, and no text of the model is in the source', async () => {
  const text = 'INJECTED*/\n#error "';
  const nodes = Array.from({ length: 50 }, (_, i) => {
    const size = `INJECTED${i}`;
    const sources = [[i ? `${text}${i - 1}` : text, [size]]];
    return makeSimpleKernel(`${text}${i}`, 'Gelu', [size], sources, { axes: [text], attrs: { approximate: 'tanh' } });
  });
  const name = await server.submitGraph(makeGraph([makeTensor(text, [text])], nodes, [`${text}49`], { opset: 20 }));
  const source = String(await exportMember(name, 'kernels.c'));
  assert.doesNotMatch(source, /INJECTED/);
  assert.equal(source.match(/^static void kernel\d+\(/gm).length, 1);
  const { functions } = decodeModel(await exportMember(name, 'model.onnx'));
  assert.deepEqual(
    functions.map((definition) => definition.name.replace(/_.*/, '')),
    ['Compiled', 'CheckLibrary'],
  );
  const { kernels, distinct_kernels, skipped } = JSON.parse(await exportMember(name, 'manifest.json'));
  assert.deepEqual([kernels, distinct_kernels, skipped], [50, 1, []]);
});

test('a kernel that cannot be compiled is named, and stays a function', async () => {
  const kernel = makeUnaryKernel('y', 'Identity', 'x');
  const { inputs, nodes } = kernel.graphs.body;
  inputs[0].dtype = nodes.at(-1).outputs[0].dtype = 'complex64';
  const name = await server.submitGraph(makeGraph([makeTensor('x', ['n'], 'complex64')], [kernel], ['y']));
  const { skipped } = JSON.parse(await exportMember(name, 'manifest.json'));
  assert.deepEqual(skipped, [{ node: 'y', reason: 'the dtype complex64 is not supported' }]);
  assert.deepEqual(await exportMember(name, 'model.onnx'), await server.exportGraph(name));
});

test('a compiled model is compiled again only without its functions', async () => {
  const name = await server.submitGraph(
    await exportMember(await server.submitGraph(makeUnaryModel('Abs')), 'model.onnx'),
  );
  await server.assertError(
    422,
    /functions of a compiled model; run "inline"/,
    'GET',
    `/v1/graphs/${name}/export?format=c`,
  );
  await server.runPasses(name, 'inline');
  assert.equal(JSON.parse(await exportMember(name, 'manifest.json')).kernels, 0);
});

test('a failed compilation says what to fix, and writes nothing', options, async () => {
  const name = await server.submitGraph(makeUnaryModel('Abs'));
  const [existing, temporary] = ['existing', 'temporary'].map((directory) => join(server.directory, directory));
  for (const directory of [existing, temporary]) mkdirSync(directory);
  writeFileSync(join(existing, 'model.onnx'), 'old');
  const lowered = await server.submitGraph(makeGraph([makeTensor('x', [2])], [makeNode('y', 'Abs', ['x'])], ['y']));
  await server.runPasses(lowered, 'lower');
  for (const [commandArguments, env, message] of [
    [[name, '-o', 'new'], { CC: 'absent-cc' }, /^passbook: cannot run the C compiler "absent-cc": .*install GCC/],
    [[name, '-o', 'existing'], { PATH: temporary, CC: '' }, /cannot run the C compiler "cc"/],
    [[name, '-o', 'existing', '--march', 'absent cpu'], {}, /ended with status 1; .*--march.*absent cpu/],
    [[name, '-o', 'new'], { CC: 'true' }, /the C compiler "true" wrote no library/],
    [[name, '-o', 'existing/model.onnx'], {}, /-o takes a directory, not a file/],
    [[name], {}, /give their directory with -o/],
    [['absent', '-o', 'new'], {}, /absent/],
    [[lowered, '-o', 'new'], {}, /is an execution graph.*the last version that can be exported is 1/],
  ]) {
    const { status, stderr } = runCompileCommand(server, commandArguments, { TMPDIR: temporary, ...env });
    assert.match(stderr, message);
    assert.equal(status, 2);
  }
  assert.ok(!existsSync(join(server.directory, 'new')));
  assert.deepEqual([readdirSync(existing), readdirSync(temporary)], [['model.onnx'], []]);
  assert.equal(readFileSync(join(existing, 'model.onnx'), 'utf8'), 'old');
});

// A masked Softmax, a normalisation and the approximation of GELU, which have formulas of their own.
function makeActivations() {
  const nodes = [
    makeScalar('one', 1),
    makeWeights('scale', [20], 0.5, 1),
    makeNode('masked', 'Add', ['x', 'mask']),
    makeNode('softmax', 'Softmax', ['masked']),
    makeNode('doubled', 'Add', ['x', 'x']),
    makeNode('normalized', 'LayerNormalization', ['doubled', 'scale']),
    makeNode('tanh', 'Tanh', ['masked']),
    makeNode('shifted', 'Add', ['one', 'tanh']),
  ];
  const inputs = [makeTensor('x', ['n', 20]), makeTensor('mask', [20])];
  return makeGraph(inputs, nodes, ['softmax', 'normalized', 'shifted'], { opset: 18 });
}

test('models that "fuse" has prepared for the CPU keep their outputs', options, async () => {
  const activations = makeActivations();
  const activationFeed = createFeed(activations, { n: 300 });
  activationFeed.mask.data.set([-100, -Infinity, -3e38]);
  const cases = [
    [activations, [activationFeed]],
    [makeOptimumDecoder(), [makeDecoderFeed([3, 1, 4, 1, 5], 7), makeDecoderFeed([9], 0)]],
  ];
  const [tasks, expected] = [[], []];
  for (const [source, feeds] of cases) {
    const name = await server.submitGraph(source);
    expected.push(await runModel(await server.exportGraph(name), ...feeds));
    await server.runPasses(name, 'simplify', { name: 'fuse', params: { target: 'cpu' } });
    const { model, library } = compileGraph(server, name, FAST_FLAGS);
    tasks.push({ model, library, feeds, threads: 2, optimize: true });
  }
  for (const [i, result] of runCompiledTasks(tasks).flat().entries())
    assertSameOutputs(getOutputs(result), expected.flat()[i]);
});

test('a temporary is kept in the output only if it is read in the order of that output', async () => {
  const countTemporaries = async (strides) => {
    const kernel = new KernelBuilder('y', ['n', 'n']);
    const stored = kernel.addOp('Store', [kernel.addOp('Tanh', [kernel.addLoad('x', ['n', 'n'])])]);
    kernel.nodes.push(makeNode('t', 'Output', [stored], {}, { outputs: [makeTensor('t', ['n', 'n'])] }));
    kernel.addStore(kernel.addOp('Abs', [kernel.addOp('Load', ['t'], { strides })]));
    const name = await server.submitGraph(makeGraph([makeTensor('x', ['n', 'n'])], [kernel.buildNode()], ['y']));
    return String(await exportMember(name, 'kernels.c')).split('allocate_temporary(call').length - 1;
  };
  assert.deepEqual([await countTemporaries(['n', 1]), await countTemporaries([0, 1])], [0, 1]);
});
