import assert from 'node:assert/strict';
import { test } from 'node:test';
import {
  makeGraph,
  makeIfNode,
  makeInt64Vector,
  makeLiteral,
  makeNode,
  makeScalar,
  makeTensor,
  makeWeights,
} from '../support/graphs.mjs';
import { decodeModel } from '../support/onnx.mjs';
import { assertSameBehaviour, createFeed, runModel } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();

async function inferShapes(source, params = {}) {
  const name = await server.submitGraph(source);
  await server.runPasses(name, { name: 'infer-shapes', params });
  await assertSameBehaviour(server, name, [createFeed(source, { h: 20 })]);
  const rows = await server.querySql('SELECT name, shape FROM tensors WHERE graph = ?', name);
  return Object.fromEntries(rows.map(([key, shape]) => [key, JSON.parse(shape)]));
}

test('sizes are expressions, propagated through shape tensors', async () => {
  const shapes = await inferShapes(
    makeGraph(
      [
        makeTensor('old', ['batch', 'past', 8]),
        makeTensor('new', ['batch', 'seq', 8]),
        makeTensor('image', [1, 1, 'h', 8]),
      ],
      [
        makeNode('all', 'Concat', ['old', 'new'], { axis: 1 }),
        makeNode('twice', 'Concat', ['all', 'all'], { axis: 0 }),
        makeNode('rows', 'Shape', ['twice'], { end: 2 }),
        makeInt64Vector('tail', [2, -1]),
        makeNode('target', 'Concat', ['rows', 'tail'], { axis: 0 }),
        makeNode('heads', 'Reshape', ['twice', 'target']),
        makeWeights('w', [1, 1, 3, 3]),
        makeNode('half', 'Conv', ['image', 'w'], { strides: [2, 2], pads: [1, 1, 1, 1] }),
        makeNode('quarter', 'MaxPool', ['half'], { kernel_shape: [2, 2], strides: [2, 2] }),
      ],
      ['heads', 'quarter'],
    ),
    { assume_equal_symbols: true },
  );
  assert.deepEqual(shapes.heads, ['2*batch', 'past+seq', 2, 4]);
  assert.deepEqual(shapes.quarter, [1, 1, 'max((h+1)//4,1)', 2]);
});

test('a loop keeps its loop-invariant sizes, and an If the sizes that both branches share', async () => {
  const body = makeGraph(
    [makeTensor('i', [], 'int64'), makeTensor('go', [], 'bool'), makeTensor('list', [null, null])],
    [makeNode('again', 'Identity', ['go']), makeNode('longer', 'Concat', ['list', 'x'], { axis: 0 })],
    [makeTensor('again', [], 'bool'), 'longer'],
  );
  const makeBranch = (name, axis) => makeGraph([], [makeNode(name, 'Concat', ['x', 'x'], { axis })], [name]);
  const shapes = await inferShapes(
    makeGraph(
      [makeTensor('x', [1, 'n']), makeTensor('flag', [], 'bool')],
      [
        makeScalar('turns', 2, 'int64'),
        makeNode('grown', 'Loop', ['turns', '', 'x'], {}, { graphs: { body } }),
        makeIfNode('same', 'flag', makeBranch('a', 1), makeBranch('b', 1)),
        makeIfNode('mixed', 'flag', makeBranch('c', 0), makeBranch('d', 1)),
      ],
      ['grown', 'same', 'mixed'],
    ),
  );
  assert.deepEqual(
    [shapes.grown, shapes.same, shapes.mixed],
    [
      [null, 'n'],
      [1, '2*n'],
      [null, null],
    ],
  );
});

test("each call of a function has its own shapes, with the caller's attributes", async () => {
  const join = makeGraph(['a'], [makeNode('b', 'Concat', ['a', 'a'], { axis: { type: 'int', ref: 'along' } })], ['b'], {
    name: 'Twice',
    domain: 'local',
    defaults: { along: 0 },
  });
  const makeCallNode = (name, attrs) => makeNode(name, 'Twice', ['x'], attrs, { domain: 'local' });
  const shapes = await inferShapes(
    makeGraph(
      [makeTensor('x', [2, 'n'])],
      [makeCallNode('tall'), makeCallNode('wide', { along: 1 })],
      ['tall', 'wide'],
      {
        functions: [join],
      },
    ),
  );
  assert.deepEqual([shapes.tall, shapes.wide, shapes.b], [[4, 'n'], [2, '2*n'], null]);
});

const dense = makeGraph(
  [makeTensor('x', ['batch', 8])],
  [makeWeights('w', [8, 4]), makeNode('p', 'MatMul', ['x', 'w']), makeNode('y', 'Relu', ['p'])],
  [makeTensor('y', ['batch', 4])],
);
const setShape = (params) => ({ name: 'set-shape', params });
const getOutputDims = async (name) =>
  decodeModel(await server.exportGraph(name)).graph.output[0].type.tensorType.shape.dim;

test('set-shape pins input sizes or makes them symbolic, and updates the outputs', async () => {
  const name = await server.submitGraph(dense);
  await server.runPasses(name, setShape({ symbols: { batch: 5 } }), 'infer-shapes');
  assert.deepEqual(await getOutputDims(name), [{ dimValue: '5' }, { dimValue: '4' }]);
  await server.runPasses(name, setShape({ inputs: { x: ['rows', 8] } }));
  assert.deepEqual(await getOutputDims(name), [{ dimParam: 'rows' }, { dimValue: '4' }]);
  assert.deepEqual((await runModel(await server.exportGraph(name), createFeed(dense, { batch: 7 })))[0].y.dims, [7, 4]);
});

test('set-shape rejects incompatible sizes, even after an earlier pass succeeded', async () => {
  const path = `/v1/graphs/${await server.submitGraph(dense)}/passes`;
  const assertSetShapeError = (status, detail, params) =>
    server.assertError(status, detail, 'POST', path, { passes: ['infer-shapes', setShape(params)] });
  await assertSetShapeError(400, /unknown input "xx"; did you mean "x"/, { inputs: { xx: [1, 8] } });
  await assertSetShapeError(400, /did you mean "batch"/, { symbols: { bacth: 1 } });
  await assertSetShapeError(422, /has 2 axes, but the new shape has 1/, { inputs: { x: [8] } });
  await assertSetShapeError(400, /a size must be/, { inputs: { x: [-1, 8] } });
});

test('a summary and a report count operators, parameters and FLOPs', async () => {
  const source = { ...dense, nodes: [...dense.nodes, makeNode('dead', 'Exp', ['y'])] };
  const name = await server.submitGraph(source);
  const { before, after } = await server.runPasses(name, setShape({ symbols: { batch: 10 } }), 'dce');
  assert.deepEqual([before.operator_count, before.flops, before.flops_assume], [3, 2 * 8 * 4 + 4 + 4, { batch: 1 }]);
  assert.deepEqual(
    [after.operators, after.parameters, after.flops],
    [{ MatMul: 1, Relu: 1 }, 32, 10 * (2 * 8 * 4 + 4)],
  );
  assert.equal((await server.requestJson('GET', `/v1/graphs/${name}`)).flops, after.flops);
});

test("fold-constants does not fold an input's default value unless it is frozen", async () => {
  const source = makeGraph(
    [makeTensor('x', [1]), { ...makeTensor('k', [1]), default: makeLiteral([2], [1]) }],
    [makeNode('n', 'Neg', ['k']), makeNode('y', 'Add', ['x', 'n'])],
    ['y'],
  );
  const name = await server.submitGraph(source);
  assert.match((await server.runPasses(name, 'fold-constants')).passes[0].notes[0].reason, /freeze_defaults/);
  assert.equal(await server.listOperators(name), 'Add Neg');
  await server.runPasses(name, { name: 'fold-constants', params: { freeze_defaults: true } });
  assert.equal(await server.listOperators(name), 'Add');
  await assertSameBehaviour(server, name, [createFeed(source)]);
});
