import assert from 'node:assert/strict';
import { readdirSync, readFileSync, statSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { PassThrough } from 'node:stream';
import { test } from 'node:test';
import { makeWeightsModel, runSqlite } from '../support/database.mjs';
import { makeGraph, makeWeights } from '../support/graphs.mjs';
import { startTestServer, waitUntil } from '../support/server.mjs';

const MiB = 1 << 20;
const large = makeWeightsModel(40);
const runGc = (server) => JSON.parse(server.runCli('gc', '--json').stdout);
const countRows = async (server, table) => (await server.querySql(`SELECT count(*) FROM ${table}`))[0][0];
const assertDatabaseValid = async (server) =>
  assert.deepEqual((await server.requestJson('POST', '/v1/check', {})).problems, []);
const assertLargeWeights = (bytes) => assert.ok(bytes.includes(large.subarray(1000, -1000)));

// Resolves once some chunks of the upload are in the database.
async function startPartialUpload(server, name) {
  const body = new PassThrough();
  const upload = server.submitGraph(body, name);
  body.write(large.subarray(0, 30 * MiB));
  await waitUntil(() =>
    server.querySql('SELECT 1 FROM held_chunk_rows WHERE holder > 1e9').then((rows) => rows.length >= 21),
  );
  const finishUpload = () => body.end(large.subarray(30 * MiB)) && upload;
  return { upload, finishUpload };
}

test('gc deletes only data that no version of any graph uses, and shrinks the file', async (t) => {
  const server = await startTestServer(t);
  await server.submitGraph(large, 'first');
  await server.submitGraph(makeWeightsModel(3, 2), 'old');
  await server.requestJson('POST', '/v1/graphs/old/fork', { name: 'fork' });
  await server.submitGraph(makeGraph([], [makeWeights('w', [9])], ['w']), 'fork');
  for (const name of ['first', 'old']) await server.requestJson('DELETE', `/v1/graphs/${name}`);
  const { chunks, bytes, held, size_before, size_after } = await server.requestJson('POST', '/v1/gc');
  assert.deepEqual([chunks, bytes, held], [41, 40 * MiB + 40 * 32, 0]);
  assert.ok(size_before > 43 * MiB && size_after < 5 * MiB);
  assert.equal(statSync(server.db).size, size_after);
  assert.ok((await server.exportGraph('fork', 'onnx', 1)).includes(makeWeightsModel(3, 2).subarray(1000, -1000)));
  assert.equal(await countRows(server, 'held_chunk_rows'), 0);
  assert.equal(runGc(server).chunks, 0);
  await assertDatabaseValid(server);
});

test("gc in another process keeps an upload's chunks, also those that the upload shares with a deleted graph", async (t) => {
  const server = await startTestServer(t);
  for (const isShared of [false, true]) {
    const { finishUpload } = await startPartialUpload(server, 'slow');
    const { chunks, held } = runGc(server);
    assert.ok(held >= 21 && chunks > 0 === isShared);
    assertLargeWeights(await server.exportGraph(await finishUpload()));
    await assertDatabaseValid(server);
    await server.requestJson('DELETE', '/v1/graphs/slow');
  }
});

test('gc reclaims the chunks of a killed upload', async (t) => {
  const server = await startTestServer(t);
  const { upload } = await startPartialUpload(server, 'slow');
  await Promise.all([assert.rejects(upload), server.stopProcess('SIGKILL')]);
  await server.startProcess();
  assert.ok(runGc(server).chunks >= 21);
  assert.deepEqual([await countRows(server, 'chunk_rows'), await countRows(server, 'held_chunk_rows')], [0, 0]);
  assert.ok(statSync(server.db).size < 2 * MiB);
});

test('an export in progress survives the deletion of its graph and gc', async (t) => {
  const server = await startTestServer(t);
  const response = await server.openRequest('GET', `/v1/graphs/${await server.submitGraph(large, 'read')}/export`);
  await server.requestJson('DELETE', '/v1/graphs/read');
  assert.deepEqual([runGc(server).held, (await server.requestJson('POST', '/v1/gc')).held], [41, 41]);
  assertLargeWeights(Buffer.concat(await response.toArray()));
  await waitUntil(() => runGc(server).chunks === 41);
});

test('gc races with submits, forks, deletions and exports', async (t) => {
  const server = await startTestServer(t);
  const models = [makeWeightsModel(2, 1), makeWeightsModel(3, 1), makeWeightsModel(25, 1)];
  let isRacing = true;
  const createAndDeleteGraphs = async (model, i) => {
    for (let round = 0; round < 6; round++) {
      const name = await server.submitGraph(model, `g${i}`);
      const [fork] = await Promise.all([
        server.sendRequest('POST', `/v1/graphs/${name}/fork`, { name: `fork${i}` }),
        server.requestJson('DELETE', `/v1/graphs/${name}`),
      ]);
      if (fork.status === 404) continue;
      assert.ok((await server.exportGraph(`fork${i}`)).includes(model.subarray(1000, -1000)));
      await assertDatabaseValid(server);
      await server.requestJson('DELETE', `/v1/graphs/fork${i}`);
    }
  };
  const runGcLoop = async () => {
    while (isRacing) await server.requestJson('POST', '/v1/gc');
  };
  const stopGcLoop = () => {
    isRacing = false;
  };
  await Promise.all([runGcLoop(), runGcLoop(), Promise.all(models.map(createAndDeleteGraphs)).finally(stopGcLoop)]);
  await waitUntil(async () => runGc(server) && !(await countRows(server, 'chunk_rows')));
});

test('a backup during an upload is a private, valid database of the committed data', async (t) => {
  const server = await startTestServer(t);
  const expected = await server.exportGraph(await server.submitGraph(makeWeightsModel(2, 3), 'kept'));
  const { finishUpload } = await startPartialUpload(server, 'slow');
  assert.equal(server.runCli('backup', 'copy.db').status, 0);
  await finishUpload();
  assert.equal(statSync(join(server.directory, 'copy.db')).mode & 0o777, 0o600);
  assert.match(server.runCli('check', '--db', 'copy.db').stdout, /^ok: graphs 1,/);
  assert.deepEqual(
    readdirSync(server.directory).filter((name) => name.startsWith('copy')),
    ['copy.db'],
  );
  server.runCli('export', 'kept', '--db', 'copy.db', '-o', 'kept.onnx');
  assert.deepEqual(readFileSync(join(server.directory, 'kept.onnx')), expected);
  assert.match(server.runCli('gc', '--db', 'copy.db').stdout, /^deleted 2\d chunks/);
});

test('a backup overwrites no file, and requires a database', async (t) => {
  const server = await startTestServer(t);
  writeFileSync(join(server.directory, 'stale.db-wal'), 'log');
  const before = readdirSync(server.directory);
  for (const [args, expectedMessage] of [
    [['passbook.db'], /exists already/],
    [['stale.db'], /stale.db-wal exists already/],
    [['no/such/directory.db'], /cannot write/],
    [['copy.db', '--db', 'typo.db'], /no database typo.db/],
    [['copy.db', '--url', server.url], /unknown option/],
  ])
    assert.match(server.runCli('backup', ...args).stderr, expectedMessage);
  assert.deepEqual(readdirSync(server.directory), before);
});

test("a newer release's database, and its write-ahead log after a crash, are not modified", async (t) => {
  const server = await startTestServer(t);
  server.runCli('save-pipeline', 'p', '-p', 'dce', '--db', 'newer.db');
  const file = join(server.directory, 'newer.db');
  runSqlite(file, '.dbconfig no_ckpt_on_close on', 'PRAGMA user_version = 99');
  const readDatabaseFiles = () => [file, `${file}-wal`].map((path) => readFileSync(path));
  const before = readDatabaseFiles();
  assert.ok(before[1].length);
  for (const args of [['list'], ['gc'], ['check'], ['backup', 'copy.db'], ['serve'], ['serve', '--read-only']]) {
    assert.match(server.runCli(...args, '--db', file).stderr, /newer Passbook/);
    assert.deepEqual(readDatabaseFiles(), before);
  }
});
