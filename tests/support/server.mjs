// A Passbook server on a scratch database, and a client for it.
import assert from 'node:assert/strict';
import { spawn, spawnSync } from 'node:child_process';
import { once } from 'node:events';
import { mkdtempSync, rmSync } from 'node:fs';
import http from 'node:http';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { Readable } from 'node:stream';
import { after, before } from 'node:test';
import { setTimeout } from 'node:timers/promises';
import { fileURLToPath } from 'node:url';
import { recordSeed } from './corpus.mjs';

export const repositoryRoot = fileURLToPath(new URL('../..', import.meta.url));
export const binaryPath = process.env.PASSBOOK_BINARY ?? join(repositoryRoot, 'build/passbook');

export class Server {
  directory = mkdtempSync(join(tmpdir(), 'passbook-test-'));
  db = join(this.directory, 'passbook.db');
  log = '';
  // Sent with every request.
  headers = {};
  #graphs = 0;

  // With `logs`, standard error is collected in `log`.
  async startProcess({ options = [], logs = false, env, program = binaryPath } = {}) {
    const args = ['serve', '--db', this.db, '--listen', '127.0.0.1:0', ...options, ...(logs ? [] : ['--quiet'])];
    this.process = spawn(program, args, {
      stdio: ['ignore', 'pipe', logs ? 'pipe' : 'inherit'],
      env: { ...process.env, ...env },
    });
    this.process.stderr?.on('data', (text) => {
      this.log += text;
    });
    this.exited = once(this.process, 'exit');
    const [line] = await Promise.race([once(this.process.stdout, 'data'), this.exited]);
    this.url = String(line).match(/https?:\S+/)[0];
    return this;
  }

  async stopProcess(signal = 'SIGTERM') {
    this.process.kill(signal);
    const [status] = await this.exited;
    // A sanitizer error, including a leak, gives a nonzero exit status.
    if (signal === 'SIGTERM') assert.equal(status, 0);
  }

  async stopAndDeleteFiles() {
    await this.stopProcess().finally(() => rmSync(this.directory, { recursive: true }));
  }

  // Resolves to the response as a stream.
  openRequest(method, path, body, headers = {}) {
    const sent = body?.constructor === Object ? JSON.stringify(body) : body;
    if (!(body instanceof Readable)) recordSeed(method, path, sent);
    return new Promise((resolve, reject) => {
      const request = http
        .request(this.url + path, { method, headers: { ...this.headers, ...headers }, agent: false }, resolve)
        .on('error', reject);
      if (body instanceof Readable) body.pipe(request);
      else request.end(sent);
    });
  }

  async sendRequest(method, path, body, headers) {
    const response = await this.openRequest(method, path, body, headers);
    const bytes = Buffer.concat(await response.toArray());
    return { status: response.statusCode, headers: response.headers, bytes };
  }

  async requestBytes(method, path, body, headers) {
    const { status, bytes } = await this.sendRequest(method, path, body, headers);
    if (status >= 300) assert.fail(`${method} ${path}: ${bytes}`);
    return bytes;
  }

  async requestJson(method, path, body, headers) {
    return JSON.parse(await this.requestBytes(method, path, body, headers));
  }

  // Checks that the request fails with a problem document, and stores no version and no weights.
  async assertError(status, detail, method, path, body, headers) {
    const queryRowCounts = () =>
      this.querySql('SELECT (SELECT count(*) FROM history), (SELECT count(*) FROM chunk_rows)');
    const before = await queryRowCounts();
    const response = await this.sendRequest(method, path, body, headers);
    assert.equal(response.headers['content-type'], 'application/problem+json', `${method} ${path} was accepted`);
    assert.match(JSON.parse(response.bytes).detail, detail);
    assert.equal(response.status, status);
    assert.deepEqual(await queryRowCounts(), before);
  }

  // Resolves to the graph's name.
  async submitGraph(body, name = `g${++this.#graphs}`) {
    await this.requestBytes('PUT', `/v1/graphs/${name}`, body);
    return name;
  }

  runPasses(graph, ...passes) {
    return this.requestJson('POST', `/v1/graphs/${graph}/passes`, { passes });
  }

  exportGraph(graph, format = 'onnx', version) {
    return this.requestBytes(
      'GET',
      `/v1/graphs/${graph}/export?format=${format}${version ? `&version=${version}` : ''}`,
    );
  }

  async querySql(sql, ...params) {
    return (await this.requestJson('POST', '/v1/sql', { sql, params })).rows;
  }

  // Returns the compute operators in all scopes of the head version, sorted and joined by spaces.
  async listOperators(graph) {
    const rows = await this.querySql(
      "SELECT op FROM nodes WHERE graph = ? AND op NOT IN ('Data', 'Const', 'NetOutput') ORDER BY op",
      graph,
    );
    return rows.flat().join(' ');
  }

  // Runs the command line in the scratch directory.
  runCli(...args) {
    return spawnSync(binaryPath, args, {
      cwd: this.directory,
      encoding: 'utf8',
      env: { ...process.env, USER: 'tester' },
    });
  }
}

// Starts one server for the tests of a file.
export function startSharedServer() {
  const server = new Server();
  before(() => server.startProcess());
  after(() => server.stopAndDeleteFiles());
  return server;
}

// Starts a server for the test `t`.
export async function startTestServer(t, settings) {
  const server = await new Server().startProcess(settings);
  t.after(() => server.stopAndDeleteFiles());
  return server;
}

// Polls `checkCondition`, and resolves to its first truthy result.
export async function waitUntil(checkCondition) {
  for (const deadline = Date.now() + 60000; Date.now() < deadline; await setTimeout(10)) {
    const result = await checkCondition();
    if (result) return result;
  }
  assert.fail(`timed out after 60 s waiting for the condition ${checkCondition}`);
}
