import assert from 'node:assert/strict';
import { execFile } from 'node:child_process';
import { once } from 'node:events';
import http from 'node:http';
import { join } from 'node:path';
import { test } from 'node:test';
import { promisify } from 'node:util';
import { makeGraph, makeNode, makeTensor } from '../support/graphs.mjs';
import { binaryPath, repositoryRoot, startSharedServer } from '../support/server.mjs';

const server = startSharedServer();

test('`run` exports its own result, although another client submits under the same name just before', async (t) => {
  const relay = http.createServer(async (request, response) => {
    if (request.url.includes('/export'))
      await server.submitGraph(makeGraph([makeTensor('x', [1])], [makeNode('y', 'Neg', ['x'])], ['y']), 'classifier');
    const { status, bytes } = await server.sendRequest(
      request.method,
      request.url,
      Buffer.concat(await request.toArray()),
    );
    response.writeHead(status).end(bytes);
  });
  await once(relay.listen(0, '127.0.0.1'), 'listening');
  t.after(() => relay.close());
  const args = [
    'run',
    join(repositoryRoot, 'examples/classifier.json'),
    '-p',
    'simplify',
    '-o',
    '-',
    '--format',
    'text',
  ];
  const { stdout } = await promisify(execFile)(binaryPath, [
    ...args,
    '--url',
    `http://127.0.0.1:${relay.address().port}`,
  ]);
  assert.equal(await server.listOperators('classifier'), 'Neg');
  assert.equal(stdout, String(await server.exportGraph('classifier', 'text', 2)));
});
