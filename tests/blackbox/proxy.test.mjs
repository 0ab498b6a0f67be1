import assert from 'node:assert/strict';
import { execFile } from 'node:child_process';
import { once } from 'node:events';
import http from 'node:http';
import { test } from 'node:test';
import { promisify } from 'node:util';
import { binaryPath, startSharedServer } from '../support/server.mjs';

const server = startSharedServer();

test('the command line bypasses a proxy for loopback, and for the hosts in no_proxy', async (t) => {
  const proxy = http.createServer((_, response) => response.end('{"status":"proxied"}'));
  await once(proxy.listen(0, '127.0.0.1'), 'listening');
  t.after(() => proxy.close());
  const getExitStatus = async (host, variables) => {
    const env = { http_proxy: `http://127.0.0.1:${proxy.address().port}`, ...variables };
    const args = ['health', '--json', '--url', server.url.replace('127.0.0.1', host)];
    return JSON.parse((await promisify(execFile)(binaryPath, args, { env })).stdout).status;
  };
  // The same address, in a notation that is not recognised as loopback.
  const other = '::ffff:127.0.0.1';
  assert.equal(await getExitStatus('127.0.0.1', { no_proxy: other }), 'ok');
  assert.equal(await getExitStatus(`[${other}]`), 'proxied');
  for (const variables of [{ no_proxy: other }, { NO_PROXY: other }, { no_proxy: '*' }])
    assert.equal(await getExitStatus(`[${other}]`, variables), 'ok');
});
