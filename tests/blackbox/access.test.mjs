import assert from 'node:assert/strict';
import { execFileSync, spawnSync } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import { makeGraph, makeNode, makeTensor } from '../support/graphs.mjs';
import { binaryPath, Server, startTestServer, waitUntil } from '../support/server.mjs';

const small = makeGraph(
  [makeTensor('x', [2])],
  [makeNode('same', 'Identity', ['x']), makeNode('y', 'Relu', ['same'])],
  ['y'],
);
const addToken = (server, ...args) => server.runCli('token', 'add', ...args).stdout.trim();
const makeAuthorizationHeader = (token) => ({ Authorization: `Bearer ${token}` });

async function listRoutes(server) {
  const { paths } = await server.requestJson('GET', '/v1/openapi.json');
  return Object.entries(paths).flatMap(([path, methods]) =>
    Object.keys(methods).map((method) => [method.toUpperCase(), path.replace('{name}', 'g').replace('{id}', '1')]),
  );
}

test('once a token exists, every data route requires a token', async (t) => {
  const server = await startTestServer(t);
  await server.submitGraph(small, 'g');
  const token = addToken(server, 'ci');
  for (const headers of [
    {},
    makeAuthorizationHeader('pb_guess'),
    makeAuthorizationHeader(token.slice(0, -1)),
    { Authorization: `Basic ${token}` },
  ]) {
    for (const [method, path] of [...(await listRoutes(server)), ['GET', '/v1/nothing']]) {
      if (!/^\/(v1\/(?!health|openapi)|metrics)/.test(path)) continue;
      const response = await server.sendRequest(method, path, undefined, headers);
      assert.deepEqual([path, response.status, response.headers['www-authenticate']], [path, 401, 'Bearer']);
    }
  }
  assert.equal((await server.requestJson('GET', '/v1/health')).status, 'ok');
  const anyHost = { ...makeAuthorizationHeader(token), Host: 'models.example' };
  assert.deepEqual(await server.requestJson('GET', '/v1/session', undefined, anyHost), {
    actor: 'ci',
    access: 'write',
    signed_in: true,
  });
});

test("the actor is the token's name, regardless of the actor in the request", async (t) => {
  const server = await startTestServer(t);
  server.headers = { ...makeAuthorizationHeader(addToken(server, 'nightly')), 'Passbook-Actor': 'someone else' };
  await server.runPasses(await server.submitGraph(small), 'simplify');
  assert.deepEqual(await server.querySql('SELECT actor FROM history UNION SELECT actor FROM runs'), [['nightly']]);
});

test('a read-only token allows reads and no writes', async (t) => {
  const server = await startTestServer(t);
  await server.submitGraph(small, 'g');
  server.headers = makeAuthorizationHeader(addToken(server, 'viewer', '--read-only'));
  await server.exportGraph('g');
  for (const [method, path] of await listRoutes(server)) {
    if (method === 'GET' || /\/(sql|compare|bisect|check)$/.test(path))
      assert.notEqual((await server.sendRequest(method, path)).status, 403, path);
    else await server.assertError(403, /"viewer" is read-only/, method, path);
  }
  assert.deepEqual(await server.querySql('SELECT count(*) FROM runs'), [[1]]);
});

test('tokens are stored hashed, and are not readable through SQL', async (t) => {
  const server = await startTestServer(t);
  const token = addToken(server, 'ci');
  server.headers = makeAuthorizationHeader(token);
  await server.submitGraph(small, 'g');
  for (const sql of [
    'SELECT * FROM access_token_rows',
    'SELECT count(*) FROM main."ACCESS_token_rows"',
    "SELECT 1 FROM (SELECT 'ci' AS name) NATURAL JOIN [access_token_rows]",
  ]) {
    await server.assertError(403, /cannot read the tokens/, 'POST', '/v1/sql', { sql });
    const passes = [{ name: 'inline', params: { nodes: { sql } } }];
    await server.assertError(403, /cannot read the tokens/, 'POST', '/v1/graphs/g/passes', { passes });
  }
  for (const file of [server.db, `${server.db}-wal`]) assert.ok(!readFileSync(file).includes(token.slice(3)));
  assert.ok(!server.runCli('token', 'list').stdout.includes(token.slice(3)));
});

test('revocation is immediate, and revoking the last token does not disable authentication', async (t) => {
  const server = await startTestServer(t);
  const old = addToken(server, 'ci');
  assert.match(server.runCli('token', 'add', 'ci').stderr, /token "ci" already/);
  assert.equal(server.runCli('token', 'revoke', 'ci').status, 0);
  for (const headers of [makeAuthorizationHeader(old), {}])
    assert.equal((await server.sendRequest('GET', '/v1/graphs', undefined, headers)).status, 401);
  assert.match(server.runCli('token', 'revoke', 'ci').stderr, /no token "ci"/);
  assert.match(server.runCli('whoami', '--url', server.url, '--token', addToken(server, 'ci')).stdout, /actor +ci/);
  assert.deepEqual(
    JSON.parse(server.runCli('token', 'list', '--json').stdout).tokens.map((token) => !token.revoked_at),
    [false, true],
  );
});

test('a non-loopback listener requires a token, also after all tokens are deleted', async (t) => {
  const server = new Server();
  for (const listen of ['0.0.0.0:0', '[::]:0'])
    assert.match(server.runCli('serve', '--listen', listen).stderr, /beyond loopback needs a token/);
  const token = addToken(server, 'ci');
  await server.startProcess({ options: ['--listen', '0.0.0.0:0'] });
  t.after(() => server.stopAndDeleteFiles());
  server.url = server.url.replace('0.0.0.0', '127.0.0.1');
  await server.requestJson('GET', '/v1/graphs', undefined, makeAuthorizationHeader(token));
  execFileSync('sqlite3', [server.db, 'DELETE FROM access_token_rows']);
  assert.equal((await server.sendRequest('GET', '/v1/graphs')).status, 401);
});

test('TLS serves clients that trust the certificate', async (t) => {
  const server = new Server();
  const createCertificate = (name) =>
    execFileSync(
      'openssl',
      `req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -keyout ${name}.key -out ${name}.pem`.split(
        ' ',
      ),
      { cwd: server.directory, stdio: 'ignore' },
    );
  for (const name of ['ours', 'other']) createCertificate(name);
  const runServeCommand = (...options) => server.runCli('serve', '--listen', '127.0.0.1:0', ...options).stderr;
  assert.match(runServeCommand('--tls-cert', 'ours.pem'), /must be given together/);
  assert.match(runServeCommand('--tls-cert', 'ours.pem', '--tls-key', 'none.key'), /cannot read none.key/);
  assert.match(runServeCommand('--tls-cert', 'ours.pem', '--tls-key', 'other.key'), /must be matching PEM files/);
  await server.startProcess({
    options: ['--tls-cert', join(server.directory, 'ours.pem'), '--tls-key', join(server.directory, 'ours.key')],
  });
  t.after(() => server.stopAndDeleteFiles());
  assert.match(server.url, /^https:/);
  assert.match(server.runCli('health', '--url', server.url, '--cacert', 'ours.pem').stdout, /status +ok/);
  assert.match(server.runCli('health', '--url', server.url, '--cacert', 'other.pem').stderr, /certificate/);
  // A test cannot add a certificate to the system trust store, so it checks that the store is not read.
  const traceFiles = (...options) =>
    spawnSync('strace', ['-e', 'trace=%file', binaryPath, 'health', '--url', server.url, ...options], {
      cwd: server.directory,
      encoding: 'utf8',
    }).stderr;
  assert.match(traceFiles(), /\/etc\/(ssl\/certs|pki)/);
  assert.doesNotMatch(traceFiles('--cacert', 'other.pem'), /\/etc\/(ssl\/certs|pki)/);
});

test('each request is logged as a line of JSON, without its token or query', async (t) => {
  const server = await startTestServer(t, { logs: true });
  const token = addToken(server, 'ci');
  await server.requestBytes('PUT', '/v1/graphs/g?message=private', small, makeAuthorizationHeader(token));
  await waitUntil(() => server.log.includes('\n'));
  await server.sendRequest('GET', '/v1/graphs/%0A%1B%5B2J', undefined, { 'Passbook-Actor': 'ci' });
  await waitUntil(() => server.log.split('\n').length > 2);
  const lines = server.log
    .trim()
    .split('\n')
    .map((line) => JSON.parse(line));
  assert.deepEqual(
    lines.map(({ method, path, status, actor, peer }) => [method, path, status, actor, peer]),
    [
      ['PUT', '/v1/graphs/g', 201, 'ci', '127.0.0.1'],
      ['GET', '/v1/graphs/\n\x1b[2J', 401, undefined, '127.0.0.1'],
    ],
  );
  for (const secret of [token, 'private', '\x1b']) assert.ok(!server.log.includes(secret));
});

test('metrics count requests by route and status', async (t) => {
  const server = await startTestServer(t);
  await server.runPasses(await server.submitGraph(small), 'simplify');
  for (const name of ['a', 'b']) await server.sendRequest('GET', `/v1/graphs/${name}`);
  const labels = 'method="GET",route="/v1/graphs/{name}"';
  const expected = [
    'passbook_versions 2',
    `passbook_requests_total{${labels},status="404"} 2`,
    `passbook_request_duration_seconds_bucket{${labels},le="+Inf"} 2`,
  ];
  let lines;
  await waitUntil(async () => {
    lines = String(await server.requestBytes('GET', '/metrics'))
      .trim()
      .split('\n');
    return expected.every((line) => lines.includes(line));
  });
  for (const line of lines) assert.match(line, /^(# (HELP|TYPE) \w+ .+|\w+(\{(\w+="[^"]*",?)+\})? [\d.]+)$/);
});

test('a failure to write a new token to the output is an error', async (t) => {
  const { db } = await startTestServer(t);
  const { status, stderr } = spawnSync('sh', ['-c', `${binaryPath} token add lost --db ${db} >/dev/full`]);
  assert.match(`${status} ${stderr}`, /^2 .*cannot print the secret, so revoke the token.*No space/);
});
