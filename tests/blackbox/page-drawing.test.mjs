// The page's drawings of one version and of two.
import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import { makeTransformer } from '../bench/models.mjs';
import {
  getQueryParameters,
  locateButton,
  locateNode,
  locateSection,
  searchGraph,
  startSharedBrowser,
  waitForDrawing,
  waitForSelection,
} from '../support/browser.mjs';
import { makeConstant, makeGraph, makeIfNode, makeNode, makeTensor, Random } from '../support/graphs.mjs';
import { makeOnnxModel, makeValueInfo } from '../support/onnx.mjs';
import { createRandomGraph, listSeeds } from '../support/random-graph.mjs';
import { repositoryRoot, startSharedServer, waitUntil } from '../support/server.mjs';
import { runtimeSkipReason } from '../support/tools.mjs';

const server = startSharedServer();
const openView = startSharedBrowser(server);
const classifier = readFileSync(join(repositoryRoot, 'examples/classifier.json'));
const getLabels = (locator) => locator.evaluateAll((all) => all.map((element) => element.ariaLabel));
const getFillColor = (page, name) =>
  locateNode(page, name)
    .locator('.outline')
    .evaluate((rect) => getComputedStyle(rect).fill);

async function openDrawing(t, view) {
  const page = await openView(t, `/graphs/${view}`);
  await waitForDrawing(page);
  return page;
}

async function assertNodeInView(page, locator) {
  const [stage, { x, y, width, height }] = [await page.locator('.stage').boundingBox(), await locator.boundingBox()];
  assert.ok(x >= stage.x && y >= stage.y && x + width <= stage.x + stage.width && y + height <= stage.y + stage.height);
}

test('a drawing labels its edges with shapes, and pans and zooms', async (t) => {
  const page = await openDrawing(t, await server.submitGraph(classifier));
  assert.equal(getQueryParameters(page).version, '1');
  assert.deepEqual([...new Set(await page.locator('.shape').allTextContents())].sort(), ['batch×2', 'batch×4']);
  const getBoundingBox = () => locateNode(page, 'MatMul').boundingBox();
  const start = await getBoundingBox();
  await page.mouse.move(60, 200);
  await page.mouse.down();
  await page.mouse.move(100, 260);
  await page.mouse.up();
  await page.mouse.wheel(0, 20);
  await waitUntil(async () => Math.round((await getBoundingBox()).y - start.y) === 40);
  assert.equal(Math.round((await getBoundingBox()).x - start.x), 40);
  await page.keyboard.down('Control');
  await page.mouse.wheel(0, -100);
  await page.keyboard.up('Control');
  await waitUntil(async () => (await getBoundingBox()).width > 1.1 * start.width);
  await locateButton(page, 'Show all').click();
  assert.deepEqual(await getBoundingBox(), start);
});

test('a click shows attributes, weight statistics and blame, and the URL records the selection', async (t) => {
  const nodes = [
    makeConstant('w', [0, 0, 0, -3, 1, 2, 3, 4, 5, 8], [5, 2]),
    makeConstant('b', [1, 2], [2]),
    makeNode('product', 'MatMul', ['x', 'w']),
    makeNode('dense', 'Add', ['product', 'b']),
    makeNode('y', 'LeakyRelu', ['dense'], { alpha: 0.25 }),
  ];
  const name = await server.submitGraph(makeGraph([makeTensor('x', [1, 5])], nodes, ['y']));
  await server.runPasses(name, 'simplify');
  const page = await openDrawing(t, name);
  await locateNode(page, 'LeakyRelu').click();
  await locateSection(page, 'Attributes').getByText('0.25').waitFor();
  await locateSection(page, 'Inputs').getByRole('link', { name: 'Gemm' }).click();
  await waitForSelection(page, 'dense');

  const shared = await openView(t, page.url().split('#')[1]);
  await locateSection(shared, 'Weights').getByRole('img', { name: 'Histogram' }).waitFor();
  assert.match(
    await locateSection(shared, 'Weights').innerText(),
    /min -3\s+max 8.*10 × float32, 40 B\s+mean\s+2\s+deviation\s+2.966\s+zeros\s+3 \(30%\)/s,
  );
  await locateSection(shared, 'Blame').getByText('changed by simplify, rule fuse-gemm').waitFor();
  await locateSection(shared, 'Blame').getByRole('link', { name: 'product', exact: true }).click();
  await locateNode(shared, 'MatMul').waitFor();
  await shared.getByLabel('Version', { exact: true }).selectOption('2');
  await shared.getByText('This node was last in version 1').waitFor();
});

test('the keyboard selects nodes, and expands and collapses scopes', async (t) => {
  const makeSubgraph = (name, op) => makeGraph([], [makeNode(name, op, ['first'])], [name]);
  const nodes = [
    makeNode('first', 'Relu', ['x']),
    makeIfNode('choice', 'c', makeSubgraph('yes', 'Sin'), makeSubgraph('no', 'Cos')),
    makeNode('y', 'Abs', ['choice']),
  ];
  const page = await openDrawing(
    t,
    await server.submitGraph(makeGraph([makeTensor('x', [2]), makeTensor('c', [], 'bool')], nodes, ['y'])),
  );
  const pressKey = async (key, name) => {
    await page.keyboard.press(key);
    await waitForSelection(page, name);
  };
  await pressKey('ArrowDown', 'x');
  await pressKey('ArrowDown', 'first');
  await pressKey('ArrowDown', 'choice');
  await page.keyboard.press('Enter');
  await locateNode(page, 'Sin').waitFor({ state: 'detached' });
  const shared = await openDrawing(t, page.url().split('#/graphs/')[1]);
  assert.equal(await locateNode(shared, /^If/).getAttribute('aria-expanded'), 'false');
  await locateNode(shared, /^If/).locator('.toggle').click();
  await locateNode(shared, 'Sin').waitFor();

  await page.keyboard.press('/');
  await page.keyboard.press('Escape');
  await pressKey('ArrowDown', 'y');
  await searchGraph(page, 'cos');
  await waitForSelection(page, 'no');
  await pressKey('Backspace', 'else_branch');
  assert.deepEqual([await locateNode(page, 'Cos').count(), await locateNode(page, 'Sin').count()], [0, 1]);
  const before = await locateNode(page, 'Sin').boundingBox();
  await page.keyboard.press('Shift+ArrowRight');
  assert.ok((await locateNode(page, 'Sin').boundingBox()).x < before.x);
  await page.keyboard.press('-');
  assert.ok((await locateNode(page, 'Sin').boundingBox()).width < before.width);
  await page.keyboard.press('Escape');
  await page.getByRole('heading', { name: 'Version 1' }).waitFor();
});

test('a call links to its function', async (t) => {
  const opsetImport = [{ version: 17 }, { domain: 'local', version: 1 }];
  const functions = [
    {
      name: 'Twice',
      domain: 'local',
      input: ['a'],
      output: ['b'],
      node: [{ opType: 'Add', input: ['a', 'a'], output: ['b'] }],
      opsetImport,
    },
  ];
  const call = { opType: 'Twice', domain: 'local', input: ['x'], output: ['y'] };
  const file = makeOnnxModel(
    { node: [call], input: [makeValueInfo('x', 1, [2])], output: [makeValueInfo('y', 1, [2])] },
    { functions, opsetImport },
  );
  const page = await openDrawing(t, await server.submitGraph(file));
  await locateNode(page, 'Twice').click();
  await page.getByRole('link', { name: 'Function', exact: true }).click();
  await waitForSelection(page, 'Twice');
  await locateNode(page, /^Twice 3 nodes/).dblclick();
  await locateNode(page, 'Add').waitFor();
});

test('nodes are coloured by partition', async (t) => {
  const name = await server.submitGraph(classifier);
  await server.runPasses(name, { name: 'partition', params: { unsupported: ['LeakyRelu'] } });
  const page = await openDrawing(t, name);
  assert.equal(await page.getByLabel('Legend').getByRole('listitem').count(), 2);
  assert.equal(await getFillColor(page, 'Identity'), await getFillColor(page, 'MatMul'));
  assert.equal(
    new Set([
      await getFillColor(page, 'MatMul'),
      await getFillColor(page, 'LeakyRelu left'),
      await getFillColor(page, 'Softmax'),
    ]).size,
    3,
  );
  await page.getByLabel('Colour by').selectOption('operator');
  await page.getByLabel('Legend').getByText('activation').waitFor();
  assert.equal(await getFillColor(page, 'LeakyRelu left'), await getFillColor(page, 'Softmax'));
});

test('nodes are coloured by stream, also in the plan', async (t) => {
  const nodes = [
    makeNode('left', 'Sin', ['x']),
    makeNode('right', 'Cos', ['x']),
    makeNode('y', 'Add', ['left', 'right']),
  ];
  const name = await server.submitGraph(makeGraph([makeTensor('x', [1024, 1024])], nodes, ['y']));
  await server.runPasses(name, { name: 'assign-streams', params: { streams: 2 } }, 'lower');
  for (const view of ['?version=2', '?version=3']) {
    const page = await openDrawing(t, name + view);
    assert.deepEqual(await page.getByLabel('Legend').getByRole('listitem').allTextContents(), ['stream 0', 'stream 1']);
    assert.notEqual(await getFillColor(page, /Sin left stream/), await getFillColor(page, /Cos right stream/));
  }
});

test('nodes are coloured by split axis', async (t) => {
  const nodes = [
    makeNode('share', 'Relu', ['x']),
    makeNode('total', 'ReduceSum', ['share']),
    makeNode('y', 'Sqrt', ['total']),
  ];
  const name = await server.submitGraph(makeGraph([makeTensor('x', [4, 3])], nodes, ['y']));
  await server.runPasses(name, 'shard');
  const page = await openDrawing(t, name);
  assert.deepEqual(await page.getByLabel('Legend').getByRole('listitem').allTextContents(), ['axis 0', 'partial sum']);
  const fills = await Promise.all(
    [/^Relu.*axis 0/, /^ReduceSum.*partial sum/, /^Sqrt/].map((label) => getFillColor(page, label)),
  );
  assert.equal(new Set(fills).size, 3);
});

test('a diff colours the changes, and steps through them', async (t) => {
  const name = await server.submitGraph(classifier);
  await server.runPasses(name, 'eliminate-identity', 'cse', 'infer-shapes');
  const edited = JSON.parse(await server.exportGraph(name, 'json'));
  edited.nodes.push(makeNode('extra', 'Tanh', ['sum']));
  await server.submitGraph(edited, name);
  const page = await openDrawing(t, `${name}/diff?from=1`);
  const listDiffLabels = async () =>
    Promise.all(
      ['added', 'removed', 'changed'].map(async (kind) =>
        (await getLabels(page.locator(`.box.${kind}`))).map((label) => label.split(' ')[1]),
      ),
    );
  assert.deepEqual(await listDiffLabels(), [['extra'], ['copy', 'right'], ['product', 'sum']]);
  assert.equal(
    new Set(await Promise.all(['extra', 'copy', 'product', 'features'].map((label) => getFillColor(page, label)))).size,
    4,
  );
  assert.deepEqual([await page.locator('.wire.added').count(), await page.locator('.wire.removed').count()], [2, 4]);

  await page
    .getByLabel(/retyped/)
    .first()
    .uncheck();
  for (const label of ['copy', 'product', 'right', 'sum', 'extra', 'copy']) {
    await locateButton(page, 'Next').click();
    await waitForSelection(page, label);
  }
  await page.keyboard.press('p');
  await page.keyboard.press('p');
  await page.getByText('4 of 5').waitFor();
  // The counter updates before the panel has loaded the node.
  await waitForSelection(page, 'sum');
  await locateSection(page, 'Differences').locator('del').first().waitFor();
  assert.deepEqual(await locateSection(page, 'Differences').locator('del').allTextContents(), ['right']);

  await page.getByLabel('To', { exact: true }).selectOption('1');
  await page.getByText('No node differs.').waitFor();
  await page.getByLabel('From', { exact: true }).selectOption('5');
  await page.locator('.box.removed').waitFor();
  assert.deepEqual((await listDiffLabels()).slice(0, 2), [['copy', 'right'], ['extra']]);
});

test('a diff runs both versions, and links to the first differing tensor', { skip: runtimeSkipReason }, async (t) => {
  const name = await server.submitGraph(classifier);
  await server.submitGraph(String(classifier).replace('0.125', '0.625'), name);
  const page = await openDrawing(t, `${name}/diff`);
  await locateButton(page, 'Run both and compare').click();
  await locateSection(page, 'Results').getByText('different', { exact: true }).waitFor();
  await page.getByRole('link', { name: 'They first differ at' }).click();
  await waitForSelection(page, 'product');
});

test('a large graph opens as groups that contain every node, and search expands them', async (t) => {
  const name = await server.submitGraph(makeTransformer(15000, 8));
  const page = await openDrawing(t, name);
  const sizes = (await getLabels(page.getByRole('treeitem'))).map((label) =>
    Number(label.match(/([\d,]+) nodes/)?.[1].replace(',', '') ?? 1),
  );
  const [[total, last]] = await server.querySql(
    "SELECT count(*), max(iif(op = 'Softmax', name, '')) FROM nodes WHERE graph = ?",
    name,
  );
  assert.ok(sizes.length < 20);
  assert.equal(
    sizes.reduce((sum, size) => sum + size),
    total,
  );

  await searchGraph(page, last);
  await waitForSelection(page, last);
  await assertNodeInView(page, page.locator('.box.selected'));
  assert.ok((await page.getByRole('treeitem').count()) < 200);
  await page.getByRole('link', { name: 'Neighbourhood' }).click();
  await waitUntil(async () => (await page.getByRole('treeitem').count()) === 40);
  await assertNodeInView(page, page.locator('.box.selected'));
});

// Runs in the browser, and returns the layout defects of the drawing.
function findLayoutDefects() {
  const getRectangle = (element) => element.querySelector('.outline:not(.under)').getBoundingClientRect();
  const boxes = [...document.querySelectorAll('.box:not(.open)')].map((element) => [
    element.ariaLabel,
    getRectangle(element),
  ]);
  const { a: scale, e: left, f: top } = document.querySelector('.canvas svg > g').getScreenCTM();
  const containsPoint = (r, x, y) =>
    x > r.left + 2 * scale && x < r.right - 2 * scale && y > r.top + 2 * scale && y < r.bottom - 2 * scale;
  const defects = boxes.flatMap(([label, a], index) =>
    boxes
      .slice(0, index)
      .filter(([, b]) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom)
      .map(([other]) => `${label} overlaps ${other}`),
  );
  for (const edge of document.querySelectorAll('.wire:not(.loose)')) {
    const length = edge.getTotalLength();
    for (let step = 0; step <= 24; step++) {
      const { x, y } = edge.getPointAtLength((length * step) / 24);
      for (const [label, r] of boxes)
        if (containsPoint(r, left + scale * x, top + scale * y)) defects.push(`a wire crosses ${label}`);
    }
  }
  return defects;
}

test('in random graphs and their diffs, no box overlaps another and no edge crosses a box', async (t) => {
  const page = await openView(t, '/');
  for (const seed of listSeeds(4)) {
    const name = await server.submitGraph(createRandomGraph(seed));
    const { version } = await server.runPasses(name, 'simplify', {
      name: 'partition',
      params: { unsupported: ['Add', 'Mul'] },
    });
    for (const view of ['?version=1', `?version=${version}`, `/diff?from=1&to=${version}`]) {
      await page.goto(`${server.url}/#/graphs/${name}${view}`);
      await page.reload();
      await waitForDrawing(page);
      assert.deepEqual(await page.evaluate(findLayoutDefects), [], `seed ${seed}, ${view}`);
    }
  }
});

test('a densely connected graph and a wide fan-out are drawn', async (t) => {
  const random = new Random(1);
  const pickEarlierNode = (before) => `n${random.nextInteger(0, before - 1)}`;
  const chain = Array.from({ length: 180 }, (_, i) =>
    makeNode(`n${i + 1}`, 'Sum', [`n${i}`, pickEarlierNode(i + 1), pickEarlierNode(i + 1)]),
  );
  const fanOutNodes = Array.from({ length: 3000 }, (_, i) => makeNode(`f${i}`, 'Neg', ['n0']));
  for (const nodes of [
    chain,
    [
      ...fanOutNodes,
      makeNode(
        'all',
        'Sum',
        fanOutNodes.map(({ name }) => name),
      ),
    ],
  ]) {
    const { name: last } = nodes.at(-1);
    const page = await openDrawing(t, await server.submitGraph(makeGraph([makeTensor('n0', [1])], nodes, [last])));
    await searchGraph(page, nodes.at(-2).name);
    await waitForSelection(page, nodes.at(-2).name);
    await assertNodeInView(page, page.locator('.box.selected'));
  }
});
