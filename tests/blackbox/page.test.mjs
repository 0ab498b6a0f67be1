// The page's list, timeline and SQL console, and signing in.
import assert from 'node:assert/strict';
import { mkdirSync, mkdtempSync, readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import { makeLargeWeightsModel, makeTransformer } from '../bench/models.mjs';
import {
  downloadFile,
  getQueryParameters,
  locateButton,
  locateNode,
  locateSection,
  searchGraph,
  startSharedBrowser,
  waitForDrawing,
  waitForSelection,
} from '../support/browser.mjs';
import { makeConstant, makeGraph, makeNode, makeTensor } from '../support/graphs.mjs';
import { makeOnnxModel, makeValueInfo } from '../support/onnx.mjs';
import { repositoryRoot, startSharedServer, startTestServer, waitUntil } from '../support/server.mjs';

const server = startSharedServer();
const openView = startSharedBrowser(server);
const classifier = readFileSync(join(repositoryRoot, 'examples/classifier.json'));
const queryPassNames = async (name) =>
  (await server.querySql('SELECT pass FROM history WHERE graph = ? ORDER BY version', name)).flat();
const locateRow = (page, name) => page.getByRole('row', { name });

// Simulates dragging files from the desktop. For a path with a directory, the directory is dragged.
async function dropFiles(page, contents) {
  const directory = mkdtempSync(join(server.directory, 'drop'));
  for (const [path, bytes] of Object.entries(contents)) {
    mkdirSync(join(directory, path, '..'), { recursive: true });
    writeFileSync(join(directory, path), bytes);
  }
  await page.locator('.drop').waitFor();
  const input = await page.context().newCDPSession(page);
  const data = { items: [], files: readdirSync(directory).map((name) => join(directory, name)), dragOperationsMask: 1 };
  for (const type of ['dragEnter', 'dragOver', 'drop'])
    await input.send('Input.dispatchDragEvent', { type, x: 300, y: 300, data });
}

test('dropped files become graphs, and a name conflict prompts the user', async (t) => {
  const page = await openView(t, '/');
  await dropFiles(page, { 'my net.json': classifier, 'broken.onnx': Buffer.from('<html>') });
  await locateRow(page, /^my_net 12 1 · submit/).waitFor();
  assert.match(await page.getByRole('alert').textContent(), /HTML or XML page/);

  await dropFiles(page, { 'my net.json': Buffer.from(String(classifier).replace('Softmax', 'Tanh')) });
  const add = page.getByRole('button', { name: 'Add as the next version' });
  await add.waitFor();
  assert.deepEqual(await queryPassNames('my_net'), ['submit']);
  await add.click();
  await page.getByRole('link', { name: 'Stored as version 2 of my_net' }).click();
  await locateNode(page, 'Tanh').waitFor();
});

test('a model is dropped with its external data, as files or in a directory, and a dump as its stages', async (t) => {
  const page = await openView(t, '/');
  const data = Buffer.from(Float32Array.of(3, 4).buffer);
  const makeExternalDataModel = (value) =>
    makeOnnxModel({
      initializer: [{ name: 'w', dataType: 1, dims: [2], dataLocation: 1, externalData: [{ key: 'location', value }] }],
      output: [makeValueInfo('w', 1, [2])],
    });
  await dropFiles(page, {
    'loose.onnx': makeExternalDataModel('loose.bin'),
    'loose.bin': data,
    'packed/model.onnx': makeExternalDataModel('data/w'),
    'packed/data/w': data,
  });
  for (const name of ['loose', 'packed']) {
    await locateRow(page, new RegExp(`^${name} `)).waitFor();
    assert.match(String(await server.exportGraph(name, 'text')), /3.0, ?4.0/);
  }
  const stage =
    'graph { op { name: "x" type: "Data" output_desc {} } op { name: "out" type: "NetOutput" input: "x:0" } }';
  await dropFiles(page, { 'ge_proto_00001_graph_0_Begin.txt': stage, 'ge_proto_00002_graph_0_Build.txt': stage });
  await locateRow(page, /^dump 2 2 · Build/).waitFor();
});

test('an upload shows its progress', async (t) => {
  const page = await openView(t, '/');
  const fileInput = page.locator('input[type=file]');
  await fileInput.waitFor();
  const network = await page.context().newCDPSession(page);
  await network.send('Network.enable');
  await network.send('Network.emulateNetworkConditions', {
    offline: false,
    latency: 0,
    downloadThroughput: -1,
    uploadThroughput: 3e6,
  });
  await fileInput.setInputFiles({
    name: 'heavy.onnx',
    mimeType: 'application/octet-stream',
    buffer: makeLargeWeightsModel(4),
  });
  await page.getByText(/^[1-9]\d?%$/).waitFor();
  await locateRow(page, /^heavy /).waitFor();
});

test('the timeline runs a pass from its form, charts the versions, downloads and reverts', async (t) => {
  const name = await server.submitGraph(classifier);
  const page = await openView(t, `/graphs/${name}/timeline`);
  const choice = page.getByLabel('Pass', { exact: true });
  await choice.waitFor();
  const passNames = (await server.requestJson('GET', '/v1/passes')).passes.map((pass) => pass.name);
  assert.deepEqual(await choice.locator('option').allTextContents(), passNames);

  await page.getByLabel('Message').fill('tidy up');
  await choice.selectOption('set-shape');
  await page.getByLabel('symbols', { exact: true }).fill('{batch: 8}');
  await locateButton(page, 'Run').click();
  assert.match(await page.getByRole('alert').textContent(), /^symbols: .*JSON/);
  await page.getByLabel('symbols', { exact: true }).fill('{"batch": 8}');
  await locateButton(page, 'Dry run').click();
  await page.getByText('set-shape would change the graph.').waitFor();
  assert.deepEqual(await queryPassNames(name), ['submit']);

  await choice.selectOption('simplify');
  await page.getByLabel('skip').selectOption(['cse', 'fuse-gemm']);
  await page.getByLabel('keep').fill('unused, left');
  await page.getByLabel('freeze_defaults').check();
  await locateButton(page, 'Run').click();
  await locateRow(page, /^v2 simplify .*skip: \[cse, fuse-gemm\].* tidy up anonymous .* m?s 11 40 B/).waitFor();
  const [[request]] = await server.querySql(
    "SELECT request FROM runs WHERE graph = ? AND status = 'committed' AND version = 2",
    name,
  );
  assert.deepEqual(JSON.parse(request).passes[0].params, {
    skip: ['cse', 'fuse-gemm'],
    keep: ['unused', 'left'],
    freeze_defaults: true,
  });
  const listChartBars = (title) =>
    page
      .getByRole('figure', { name: title })
      .getByRole('link')
      .evaluateAll((all) => all.map((bar) => bar.title));
  assert.deepEqual(await listChartBars('Nodes'), ['v1: 12', 'v2: 11']);

  await page.getByLabel('Download as').selectOption('text');
  const file = await downloadFile(page, locateButton(locateRow(page, /^v1 /), 'Download'));
  assert.deepEqual(file, { name: `${name}.txt`, bytes: await server.exportGraph(name, 'text', 1) });

  await server.runPasses(name, { name: 'extract', params: { outputs: ['product'] } });
  await locateButton(locateRow(page, /^v1 /), 'Revert').click();
  assert.match(await page.getByRole('alert').textContent(), /is at version 3/);
  await locateRow(page, /^v3 extract/).waitFor();
  await locateButton(locateRow(page, /^v1 /), 'Revert').click();
  await locateRow(page, /^v4 revert .* 12 40 B/).waitFor();
  assert.deepEqual(await listChartBars('Bytes of weights'), ['v1: 40 B', 'v2: 40 B', 'v3: 32 B', 'v4: 40 B']);
});

test('a stored pipeline is run from the form', async (t) => {
  const testServer = await startTestServer(t);
  await testServer.requestJson('PUT', '/v1/pipelines/tidy', { passes: ['cse', 'dce'] });
  const page = await openView(t, `/graphs/${await testServer.submitGraph(classifier)}/timeline`, {
    server: testServer,
  });
  await page.getByLabel('Pass', { exact: true }).selectOption('pipeline tidy');
  await locateButton(page, 'Run').click();
  await page.getByRole('link', { name: 'dce made version 3.' }).click();
  await page.getByText('1 removed').waitFor();
});

test('a long run shows its progress, and can be cancelled', async (t) => {
  const name = await server.submitGraph(makeTransformer(30000, 8));
  const page = await openView(t, `/graphs/${name}/timeline`);
  // No single pass is slow enough.
  await page.route('**/graphs/*/passes', (route) =>
    route.continue({ postData: { ...route.request().postDataJSON(), passes: Array(1000).fill('simplify') } }),
  );
  await locateButton(page, 'Run').click();
  await page.getByText(/simplify, step \d+ of 1000/).waitFor();
  await locateButton(page, 'Cancel').click();
  await page.getByText('Cancelled.').waitFor();
  assert.deepEqual(await queryPassNames(name), ['submit']);
});

test('every example query runs, and rows link to nodes', async (t) => {
  const name = await server.submitGraph(classifier);
  await server.runPasses(name, 'simplify');
  const page = await openView(t, `/sql?graph=${name}`);
  const examples = page.getByRole('navigation', { name: 'Examples' }).getByRole('link');
  await examples.first().waitFor();
  for (const example of await examples.all()) {
    const [response] = await Promise.all([page.waitForResponse('**/v1/sql'), example.click()]);
    assert.equal(response.status(), 200, await response.text());
  }
  await examples.getByText('Largest weights').click();
  await locateRow(page, /weights float32/)
    .getByRole('link')
    .first()
    .click();
  await waitForSelection(page, 'weights');

  await page.goBack();
  await page
    .getByLabel('Query')
    .fill("SELECT version, change, node, name FROM changes WHERE graph = :graph AND rule = 'dce'");
  await page.keyboard.press('Control+Enter');
  await page.getByText('1 row', { exact: true }).waitFor();
  assert.match(
    String((await downloadFile(page, locateButton(page, 'Download CSV'))).bytes),
    /^"version",.*\s+2,"removed",\d+,"unused"/,
  );
  const shared = await openView(t, page.url().split('#')[1]);
  await locateRow(shared, /removed/)
    .getByRole('link')
    .first()
    .click();
  await waitForSelection(shared, 'unused');
  assert.equal(getQueryParameters(shared).version, '1');

  await page.getByLabel('Query').fill('SELECT id FROM runs WHERE graph = :graph');
  await locateButton(page, 'Run').click();
  await page.getByText('2 rows').waitFor();
  assert.equal(await page.getByRole('table').getByRole('link').count(), 0);
  await page.getByLabel('Query').fill('SELECT nothing_here');
  await locateButton(page, 'Run').click();
  await page.getByRole('alert').waitFor();
});

test('names that contain markup are escaped in every view', async (t) => {
  const markup = '<img src=x onerror=alert(1)><script>alert(2)</script>';
  const nodes = [
    makeConstant(`${markup}w`, Array(9).fill(1), [9]),
    makeNode(`${markup}copy`, 'Identity', ['x']),
    makeNode(markup, '<b>Op</b>', [`${markup}copy`, `${markup}w`], { '<b>key</b>': markup }, { domain: '<b>' }),
  ];
  const name = await server.submitGraph(makeGraph([makeTensor('x', ['<b>n</b>'])], nodes, [makeTensor(markup, [1])]));
  await server.requestJson(
    'POST',
    `/v1/graphs/${name}/passes`,
    { passes: ['simplify'], message: markup },
    { 'Passbook-Actor': '<b>me</b>' },
  );
  const page = await openView(t, `/graphs/${name}`);
  page.on('dialog', () => assert.fail('a script in a name was executed'));
  const assertText = async (where, text = markup) => {
    await where.getByText(text).first().waitFor();
    assert.equal(await page.locator('main :is(img, script, b)').count(), 0);
  };
  await assertText(page.locator('.canvas'), '<b>Op</b>');
  await assertText(page.locator('.canvas'), '[<b>n</b>]');
  await page.getByLabel('Find a node').fill('onerror');
  await assertText(page.getByRole('listbox'));
  await page.getByRole('option', { name: '<b>Op</b>' }).click();
  for (const part of ['Attributes', 'Blame', 'Outputs']) await assertText(locateSection(page, part));
  await assertText(locateSection(page, 'Weights'), '</script>w');
  await page.getByRole('link', { name: 'Diff' }).click();
  await page.locator('.box.removed').waitFor();
  await searchGraph(page, markup);
  await assertText(locateSection(page, 'Differences'));
  await page.getByRole('link', { name: 'Timeline' }).click();
  await assertText(page.getByRole('table'));
  await page.goto(
    `${server.url}/#/sql?${new URLSearchParams({ q: `SELECT name AS "<b>name</b>" FROM nodes WHERE graph = '${name}'` })}`,
  );
  await assertText(page.getByRole('table'), `${markup}w`);
  await page.goto(`${server.url}/#/graphs/${encodeURIComponent(markup)}`);
  await assertText(page.getByRole('alert'), 'onerror');
});

test('the theme follows the system until one is chosen', async (t) => {
  const page = await openView(t, '/', { colorScheme: 'dark' });
  const isDark = () =>
    page.evaluate(() => Number(getComputedStyle(document.documentElement).backgroundColor.match(/\d+/)) < 128);
  assert.equal(await isDark(), true);
  await page.getByLabel('Theme').selectOption('light');
  await page.reload();
  await waitUntil(async () => !(await isDark()));
});

test('with tokens, the page signs in and out, and shows no write controls for a read-only token', async (t) => {
  const guarded = await startTestServer(t);
  await guarded.submitGraph(classifier, 'g');
  const exported = await guarded.exportGraph('g');
  const [writer, reader] = [['ada'], ['viewer', '--read-only']].map((args) =>
    guarded.runCli('token', 'add', ...args).stdout.trim(),
  );
  const page = await openView(t, '/graphs/g', { server: guarded });
  page.on('request', (request) => assert.ok(![writer, reader].some((token) => request.url().includes(token))));
  const submitToken = async (token) => {
    await page.getByLabel('Token').fill(token);
    await locateButton(page, 'Sign in').click();
  };
  await submitToken('wrong');
  await page.getByRole('alert').waitFor();
  await submitToken(reader);
  await waitForDrawing(page);
  await page.getByRole('link', { name: 'Timeline' }).click();
  assert.deepEqual((await downloadFile(page, locateButton(page, 'Download'))).bytes, exported);
  assert.equal(await page.locator('form, .drop').count(), 0);

  await locateButton(page, 'Sign out').click();
  await page.getByLabel('Token').waitFor();
  assert.equal(await page.evaluate(() => sessionStorage.length), 0);
  await submitToken(writer);
  await page.reload();
  await dropFiles(page, { 'next.json': Buffer.from(String(classifier).replace('Softmax', 'Tanh')) });
  await locateRow(page, /^v2 submit ada/).waitFor();
  assert.equal(guarded.runCli('token', 'revoke', 'ada').status, 0);
  await locateButton(page, 'Run').click();
  await page.getByLabel('Token').waitFor();
});
