// Conditional requests (RFC 9110), Prefer (RFC 7240) and the idle timeout.
import assert from 'node:assert/strict';
import { once } from 'node:events';
import { connect } from 'node:net';
import { DatabaseSync } from 'node:sqlite';
import { test } from 'node:test';
import { setTimeout } from 'node:timers/promises';
import { makeWeightsModel } from '../support/database.mjs';
import { makeGraph, makeNode, makeTensor } from '../support/graphs.mjs';
import { Server, startSharedServer, startTestServer } from '../support/server.mjs';

const server = startSharedServer();
const createSource = (size = 2) =>
  makeGraph([makeTensor('x', [size])], [makeNode('same', 'Identity', ['x']), makeNode('y', 'Relu', ['same'])], ['y']);
const createGraph = async () => `/v1/graphs/${await server.submitGraph(createSource())}`;
const getEtag = async (path) => (await server.sendRequest('HEAD', path)).headers.etag;
const getStatus = async (...request) => (await server.sendRequest(...request)).status;

let forkCount = 0;
const graphWrites = {
  submit: (path) => ['PUT', path, createSource(3)],
  passes: (path) => ['POST', `${path}/passes`, { passes: ['simplify'] }],
  revert: (path) => ['POST', `${path}/revert`, { version: 1 }],
  fork: (path) => ['POST', `${path}/fork`, { name: `fork${++forkCount}` }],
  delete: (path) => ['DELETE', path, undefined],
};

for (const [name, makeRequest] of Object.entries(graphWrites)) {
  test(`${name} evaluates If-Match and If-None-Match`, async () => {
    const path = await createGraph();
    const staleEtag = await getEtag(path);
    await server.requestBytes('PUT', path, createSource(4));
    const etag = await getEtag(path);
    for (const headers of [
      { 'If-Match': staleEtag },
      { 'If-Match': `W/${etag}` },
      { 'If-Match': etag.slice(1, -1) },
      { 'If-None-Match': '*' },
      { 'If-None-Match': [staleEtag, `"a,b", W/${etag}`] },
      { 'If-Match': etag, 'If-None-Match': etag },
      { 'If-Match': staleEtag, Prefer: 'respond-async' },
    ])
      await server.assertError(412, /is false: the graph "g\d+" has the ETag "2-/, ...makeRequest(path), headers);
    await server.assertError(400, /quoted ETags/, ...makeRequest(path), { 'If-None-Match': 'bare' });
    await server.requestBytes(...makeRequest(path), { 'If-Match': [staleEtag, etag], 'If-None-Match': staleEtag });
  });
}

test('"*" tests existence, and other errors take precedence', async () => {
  const path = '/v1/graphs/absent';
  await server.assertError(412, /does not exist/, 'PUT', path, createSource(), { 'If-Match': '*' });
  await server.assertError(404, /no graph/, 'DELETE', path, undefined, { 'If-Match': '"x"' });
  assert.equal(await getStatus('PUT', path, createSource(), { 'If-None-Match': '*' }), 201);
  assert.equal(await getStatus('PUT', path, createSource(3), { 'If-Match': '*' }), 200);
  await server.assertError(412, /does not exist/, 'POST', '/v1/gc', undefined, { 'If-Match': '*' });
});

test('an ETag does not survive deleting and recreating its graph', async () => {
  const path = await createGraph();
  const etag = await getEtag(path);
  await server.requestBytes('DELETE', path);
  await server.requestBytes('PUT', path, createSource());
  assert.equal(await getStatus('DELETE', path, undefined, { 'If-Match': etag }), 412);
});

test('the ETags of an export and of a POST response validate the next write', async () => {
  const path = await createGraph();
  for (const [index, format] of ['onnx', 'json', 'bundle'].entries()) {
    const headers = { 'If-Match': await getEtag(`${path}/export?format=${format}`) };
    assert.equal(await getStatus('PUT', path, createSource(5 + index), headers), 200);
    assert.equal(await getStatus('PUT', path, createSource(), headers), 412);
  }
  const { headers } = await server.sendRequest(...graphWrites.passes(path), {
    'If-Match': await getEtag(`${path}/export`),
  });
  assert.equal(headers.etag, await getEtag(path));
  assert.equal(await getEtag(`${path}?version=1`), undefined);
});

test('a GET with an ETag is conditional', async () => {
  const path = await createGraph();
  for (const url of [path, `${path}/export`]) {
    const etag = await getEtag(url);
    for (const [headers, expected] of [
      [{ 'If-None-Match': `"x", W/${etag}` }, 304],
      [{ 'If-None-Match': '*' }, 304],
      [{ 'If-None-Match': '"x"', 'If-Match': etag }, 200],
      [{ 'If-Match': '"x"' }, 412],
    ])
      assert.equal(await getStatus('GET', url, undefined, headers), expected);
  }
});

test('pipelines have ETags, and a retired one does not exist', async () => {
  const path = '/v1/pipelines/p';
  const savePipeline = (pass, headers) => getStatus('PUT', path, { passes: [pass] }, headers);
  assert.deepEqual(
    [await savePipeline('dce', { 'If-Match': '*' }), await savePipeline('dce', { 'If-None-Match': '*' })],
    [412, 201],
  );
  const headers = { 'If-Match': await getEtag(path) };
  assert.deepEqual([await savePipeline('cse', headers), await savePipeline('dce', headers)], [200, 412]);
  assert.equal(await getStatus('DELETE', path, undefined, headers), 412);
  assert.equal(await getStatus('DELETE', path, undefined, { 'If-Match': await getEtag(path) }), 200);
  assert.equal(await savePipeline('dce', { 'If-None-Match': '*' }), 200);
});

test('of concurrent conditional writes through two servers, exactly one succeeds', async (t) => {
  const second = Object.assign(new Server(), { db: server.db });
  await second.startProcess();
  t.after(() => second.stopAndDeleteFiles());
  const bodies = {
    '/v1/graphs/race': (seed) => createSource(seed),
    '/v1/pipelines/race': (seed) => ({ passes: Array(seed).fill('dce') }),
  };
  for (const [path, makeBody] of Object.entries(bodies)) {
    for (let round = 0; round < 4; round++) {
      const headers = round ? { 'If-Match': await getEtag(path) } : { 'If-None-Match': '*' };
      const sendRequest = (_, i) =>
        (i % 2 ? server : second).sendRequest('PUT', path, makeBody(8 * round + i + 1), headers);
      const statuses = (await Promise.all(Array.from({ length: 8 }, sendRequest))).map(({ status }) => status);
      assert.deepEqual(statuses.sort(), [round ? 200 : 201, ...Array(7).fill(412)]);
    }
  }
});

test('a retry gets the first response, although its precondition has become false', async () => {
  const path = await createGraph();
  const headers = { 'If-Match': await getEtag(path), 'Idempotency-Key': 'conditional' };
  for (let i = 0; i < 2; i++)
    assert.equal((await server.requestJson('PUT', path, createSource(3), headers)).version, 2);
  assert.equal(await getStatus('PUT', path, createSource(3), { ...headers, 'If-Match': '*' }), 422);
});

test('Prefer is parsed as a list of preferences', async () => {
  const path = await createGraph();
  for (const [prefer, expectedStatus] of [
    ['RESPOND-Async', 202],
    ['return=minimal,, respond-async ; a="b,wait=60"', 202],
    [['handling=lenient', 'respond-async=""'], 202],
    ['respond-async; wait=60', 202],
    ['respond-async, nowait=60', 202],
    ['respond-async, wait=60s', 202],
    ['respond-async, wait=0, wait=60', 202],
    ['respond-async, Wait = "60"', 200],
    [['wait=99999999999999999999999', 'respond-async'], 200],
    ['no-respond-async', 200],
    ['respond-async-later', 200],
    ['a=respond-async', 200],
    ['a; respond-async', 200],
    ['a="\\", respond-async, "', 200],
    ['"respond-async', 200],
    ['wait=1', 200],
  ]) {
    const { status, headers } = await server.sendRequest(...graphWrites.passes(path), { Prefer: prefer });
    const expectedHeader = expectedStatus === 202 ? 'respond-async' : undefined;
    assert.deepEqual([status, headers['preference-applied']], [expectedStatus, expectedHeader], String(prefer));
  }
});

test('an upload that waits for the write lock does not time out, but an idle client does', async (t) => {
  const strict = await startTestServer(t, { options: ['--idle-timeout', '2'] });
  const body = makeWeightsModel(96);
  const database = new DatabaseSync(strict.db, { timeout: 30000 });
  database.exec('BEGIN IMMEDIATE');
  const upload = strict.sendRequest('PUT', '/v1/graphs/large', body);
  await once(connect(new URL(strict.url).port, '127.0.0.1').resume(), 'close');
  await setTimeout(1500);
  database.close();
  assert.equal((await upload).status, 201);
});
