// A server without tokens serves only its own user and root.
import assert from 'node:assert/strict';
import { spawn, spawnSync } from 'node:child_process';
import { once } from 'node:events';
import { chmodSync, copyFileSync, mkdtempSync, rmSync } from 'node:fs';
import { networkInterfaces, tmpdir } from 'node:os';
import { join } from 'node:path';
import { test } from 'node:test';
import { makeGraph, makeNode, makeTensor } from '../support/graphs.mjs';
import { binaryPath, startTestServer, waitUntil } from '../support/server.mjs';

const OTHER_UID = 65534;
const SERVICE_UID = 65533;
const needsRoot = { skip: process.getuid() !== 0 && 'changing the user requires root' };
const hasIpv6 = networkInterfaces().lo.some(({ family }) => family === 'IPv6');
const model = makeGraph([makeTensor('x', [2])], [makeNode('y', 'Relu', ['x'])], ['y']);

function sendRequestAsUser(uid, url, ...options) {
  const args = ['-qsg', '--noproxy', '*', '-w', '\n%{http_code}', ...options, url];
  const { stdout } = spawnSync('curl', args, { uid, gid: uid, cwd: '/', encoding: 'utf8' });
  return { status: Number(stdout.slice(-3)), body: stdout.slice(0, -4) };
}

for (const host of ['127.0.0.1', '127.0.0.2', ...(hasIpv6 ? ['[::1]'] : [])]) {
  test(`another user is rejected on ${host} without a token`, needsRoot, async (t) => {
    const server = await startTestServer(t, { options: ['--listen', `${host}:0`] });
    await server.submitGraph(model, 'g');
    const url = `${server.url}/v1/graphs/g`;
    const errorResponse = sendRequestAsUser(OTHER_UID, `${url}/export`);
    assert.equal(errorResponse.status, 403);
    assert.match(errorResponse.body, /only root and the server's own user \(uid 0\), not uid 65534/);
    assert.equal(sendRequestAsUser(OTHER_UID, url, '-X', 'DELETE', '-H', 'Passbook-Actor: alice').status, 403);
    assert.deepEqual(await server.querySql('SELECT status, actor FROM runs'), [['committed', 'anonymous']]);
    for (const path of ['/', '/v1/health']) assert.equal(sendRequestAsUser(OTHER_UID, server.url + path).status, 200);
    assert.equal(sendRequestAsUser(0, url, '--interface', 'lo').status, 200);
    const token = server.runCli('token', 'add', 'guest').stdout.trim();
    assert.equal(sendRequestAsUser(OTHER_UID, url, '-H', `Authorization: Bearer ${token}`).status, 200);
  });
}

test('a client that closed its socket before it was identified is rejected', needsRoot, async (t) => {
  const server = await startTestServer(t, { logs: true });
  await server.submitGraph(model, 'g');
  server.process.kill('SIGSTOP');
  sendRequestAsUser(OTHER_UID, `${server.url}/v1/graphs/g`, '-X', 'DELETE', '--max-time', '0.3');
  server.process.kill('SIGCONT');
  await waitUntil(() => server.log.includes('"DELETE"'));
  assert.match(server.log, /cannot identify the owner/);
  assert.equal((await server.requestJson('GET', '/v1/graphs/g')).head, 1);
});

test('an unprivileged server serves its own user and root', needsRoot, async (t) => {
  const directory = mkdtempSync(join(tmpdir(), 'passbook-test-'));
  chmodSync(directory, 0o777);
  copyFileSync(binaryPath, join(directory, 'passbook'));
  const options = { uid: SERVICE_UID, gid: SERVICE_UID, cwd: directory, stdio: ['ignore', 'pipe', 'inherit'] };
  const child = spawn('./passbook', ['serve', '--listen', '127.0.0.1:0', '--quiet'], options);
  const exited = once(child, 'exit');
  t.after(async () => {
    child.kill();
    await exited;
    rmSync(directory, { recursive: true });
  });
  const [url] = String(await Promise.race([once(child.stdout, 'data'), exited])).match(/http:\S+/);
  const statuses = [SERVICE_UID, 0, OTHER_UID].map((uid) => sendRequestAsUser(uid, `${url}/v1/graphs`).status);
  assert.deepEqual(statuses, [200, 200, 403]);
});
