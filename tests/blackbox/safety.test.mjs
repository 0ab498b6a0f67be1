import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { existsSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { PassThrough } from 'node:stream';
import { test } from 'node:test';
import { makeGraph, makeNode, makeTensor } from '../support/graphs.mjs';
import { makeOnnxModel, makeValueInfo } from '../support/onnx.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const assertSqlError = (status, detail, sql, overrides) =>
  server.assertError(status, detail, 'POST', '/v1/sql', { sql, ...overrides });
const longRunRequest = 'WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)';

test('cross-origin requests from a web page are rejected', async () => {
  await server.assertError(403, /Host header/, 'GET', '/v1/graphs', undefined, { Host: 'localhost.example:80' });
  for (const Origin of ['https://example.com', 'null', 'http://127.0.0.1:1'])
    await server.assertError(403, /Origin/, 'POST', '/v1/sql', { sql: 'SELECT 1' }, { Origin });
  assert.equal((await server.sendRequest('GET', '/v1/graphs', undefined, { Origin: server.url })).status, 200);
});

test('SQL cannot write, attach databases or access files', async () => {
  const file = join(server.directory, 'leak');
  for (const sql of [
    'DELETE FROM nodes',
    'DELETE FROM run_rows',
    `VACUUM INTO '${file}'`,
    `ATTACH '${file}' AS x`,
    'PRAGMA query_only = 0',
    'CREATE TEMP TABLE t (a)',
    'BEGIN',
  ])
    await assertSqlError(403, /read-only/, sql);
  await assertSqlError(400, /one SQL statement/, 'SELECT 1; DROP VIEW nodes');
  await assertSqlError(400, /not authorized/, `SELECT load_extension('${file}')`);
  await assertSqlError(400, /no such table/, 'SELECT * FROM sqlite_stmt');
  await assertSqlError(400, /no statement/, '-- nothing');
  assert.ok(!existsSync(file));
});

test('SQL has limits on time, memory and rows, and works again after exceeding them', async () => {
  await assertSqlError(422, /time limit/, `${longRunRequest} SELECT count(*) FROM n`, { timeout_ms: 100 });
  await assertSqlError(
    422,
    /256 MiB of memory/,
    `${longRunRequest} SELECT length(group_concat(printf('%100000d', i))) FROM (SELECT i FROM n LIMIT 4000)`,
  );
  await assertSqlError(422, /1000000 rows/, `${longRunRequest} SELECT i FROM n`);
  assert.deepEqual(await server.querySql('SELECT sum(value), ? FROM json_each(?)', 'é', [1, 2]), [[3, 'é']]);
});

test('CSV keeps formulas as text', async () => {
  const name = await server.submitGraph(makeGraph([makeTensor('x', [1])], [makeNode('=1+"2"', 'Relu', ['x'])], ['x']));
  const body = { sql: "SELECT name, -1 AS n FROM nodes WHERE graph = :graph AND op = 'Relu'", params: { graph: name } };
  assert.equal(
    String(await server.requestBytes('POST', '/v1/sql', body, { Accept: 'text/csv' })),
    '"name","n"\r\n"\'=1+""2""",-1\r\n',
  );
});

test('an unfinished upload blocks neither readers nor writers', async () => {
  const large = makeOnnxModel({
    initializer: [{ name: 'w', dataType: 2, dims: [48 << 20], rawData: Buffer.alloc(48 << 20, 'weights') }],
    output: [makeValueInfo('w', 2, [48 << 20])],
  });
  const body = new PassThrough();
  const upload = server.submitGraph(body, 'slow');
  await new Promise((resolve) => body.write(large.subarray(0, 40 << 20), resolve));
  await server.exportGraph(await server.submitGraph(makeGraph([makeTensor('x', [1])], [], ['x'])));
  assert.deepEqual(await server.querySql("SELECT * FROM graphs WHERE name = 'slow'"), []);
  body.end(large.subarray(40 << 20));
  assert.ok((await server.exportGraph(await upload)).includes(large.subarray(1000, -1000)));
});

test('a database of another program or of a newer release is rejected and not modified', () => {
  server.runCli('list', '--db', 'newer.db');
  for (const [file, sql, expectedMessage] of [
    ['other.db', 'CREATE TABLE t (a)', /not a Passbook database/],
    ['newer.db', 'PRAGMA user_version = 99', /newer Passbook/],
  ]) {
    execFileSync('sqlite3', [join(server.directory, file), sql]);
    const before = readFileSync(join(server.directory, file));
    assert.match(server.runCli('list', '--db', file).stderr, expectedMessage);
    assert.deepEqual(readFileSync(join(server.directory, file)), before);
  }
});
