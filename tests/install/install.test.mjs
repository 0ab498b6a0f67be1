// Builds a clone of the committed tree, packages it, and uses the package outside any checkout.
import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { existsSync, mkdirSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { after, before, test } from 'node:test';
import { makeTransformer } from '../bench/models.mjs';
import { makeTensor } from '../support/graphs.mjs';
import { readNpz, writeNpz } from '../support/mpi.mjs';
import { assertSameOutputs, createFeed, runModel } from '../support/runtime.mjs';
import { repositoryRoot, Server } from '../support/server.mjs';

const directory = mkdtempSync(join(tmpdir(), 'passbook-install-'));
const env = { ...process.env, PATH: `${directory}/deb/usr/bin:${process.env.PATH}` };
const runShell = (script) =>
  execFileSync('bash', ['-eo', 'pipefail', '-c', script], { cwd: directory, env, encoding: 'utf8' });

before(() => {
  runShell(`git clone -q file://${repositoryRoot} clone
    cmake -S clone -B clone/build -G Ninja && cmake --build clone/build
    cmake --install clone/build --prefix local
    (cd clone/build && cpack) && mv clone/build/passbook_*.deb passbook.deb
    rm -r clone && dpkg-deb -x passbook.deb deb`);
  writeFileSync(join(directory, 'model.onnx'), makeTransformer(1, 16));
});
after(() => rmSync(directory, { recursive: true }));

test('both installation methods give a program that works end to end', async () => {
  const feed = createFeed({ inputs: [makeTensor('x', [2, 3, 16])] });
  for (const prefix of ['local', 'deb/usr']) {
    runShell(`rm -f passbook.db* simple.onnx; ${prefix}/bin/passbook run model.onnx -p simplify -o simple.onnx`);
    const [[actual], [expected]] = await Promise.all(
      ['simple.onnx', 'model.onnx'].map((file) => runModel(join(directory, file), feed)),
    );
    assertSameOutputs(actual, expected);
  }
  assert.match(runShell('passbook sql "SELECT pass FROM history" --csv'), /"submit"\s+"simplify"/);
});

test('both installations run a sharded model under mpirun', () => {
  const feed = createFeed({ inputs: [makeTensor('x', [4, 3, 16])] });
  writeNpz(join(directory, 'in.npz'), feed);
  for (const prefix of ['local', 'deb/usr']) {
    runShell(`rm -f ranks.db* whole.npz sharded.npz; export PASSBOOK_DB=ranks.db
      ${prefix}/bin/passbook run model.onnx -p shard --param devices=2 --param cut=tensor
      ${prefix}/bin/passbook execute model --version 1 --inputs in.npz -o whole.npz
      ${prefix}/bin/passbook execute model --inputs in.npz -o sharded.npz`);
    assertSameOutputs(readNpz(join(directory, 'sharded.npz')), readNpz(join(directory, 'whole.npz')));
  }
});

test('both installations run models in their own ONNX Runtime', () => {
  for (const prefix of ['local', 'deb/usr']) {
    const command = `${prefix}/bin/passbook run model.onnx -p simplify --verify --db verify.db --json`;
    assert.match(runShell(`rm -f verify.db*; ${command}`), /"verdict":"equal"/);
    rmSync(join(directory, prefix, 'lib/passbook/libonnxruntime.so.1'));
    assert.match(runShell(`rm -f verify.db*; ! ${command} 2>&1`), new RegExp(`${prefix}/lib/passbook/libonnxruntime`));
  }
});

test('the package lists its library dependencies, and contains the manual', () => {
  assert.match(runShell('dpkg-deb -f passbook.deb Depends'), /libmicrohttpd.*libsqlite3/s);
  assert.ok(existsSync(join(directory, 'deb/usr/share/doc/passbook/docs/api.md')));
  const page = runShell('zcat -f deb/usr/share/man/man1/passbook.1* | groff -man -ww -Tascii -P-cbou 2>&1');
  assert.doesNotMatch(page, /warning/);
  assert.match(page, /run-pass GRAPH.*--dry-run/s);
});

test('bash completes subcommands, their options and passes', () => {
  const listCompletions = (...args) =>
    runShell(`. deb/usr/share/bash-completion/completions/passbook
      COMP_WORDS=(passbook ${args.join(' ')}) COMP_CWORD=${args.length}
      _passbook passbook ${args.at(-1)} ${args.at(-2) ?? 'passbook'}; echo "\${COMPREPLY[@]}"`).trim();
  assert.deepEqual(
    [listCompletions('hist'), listCompletions('serve', '--tls'), listCompletions('run', '-p', 'simp')],
    ['history', '--tls-cert --tls-key', 'simplify'],
  );
});

test("the systemd unit's command serves the page and the API", async (t) => {
  const unit = readFileSync(join(directory, 'deb/usr/lib/systemd/system/passbook.service'), 'utf8');
  const [program, subcommand, ...options] = unit
    .match(/^ExecStart=(.*) \$PASSBOOK_OPTIONS$/m)[1]
    .replace('%S', directory)
    .split(' ');
  mkdirSync(join(directory, unit.match(/^StateDirectory=(.*)$/m)[1]));
  assert.equal(subcommand, 'serve');
  const server = await new Server().startProcess({ program: join(directory, 'deb/usr/bin', program), options });
  t.after(() => server.stopAndDeleteFiles());
  assert.equal((await server.runPasses(await server.submitGraph(makeTransformer(1, 16)), 'simplify')).version, 2);
  assert.match(String(await server.requestBytes('GET', '/')), /<title>/);
});
