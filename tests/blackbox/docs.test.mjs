// Runs the examples in the manual. Each page gets its own server and directory.
import assert from 'node:assert/strict';
import { spawnSync } from 'node:child_process';
import { existsSync, mkdirSync, readdirSync, readFileSync, symlinkSync, writeFileSync } from 'node:fs';
import { basename, join } from 'node:path';
import { test } from 'node:test';
import { makeTransformer } from '../bench/models.mjs';
import { binaryPath, repositoryRoot, Server } from '../support/server.mjs';

const pages = [
  'README.md',
  ...readdirSync(join(repositoryRoot, 'docs'))
    .filter((name) => name.endsWith('.md'))
    .map((name) => `docs/${name}`),
];
const extractExamples = (page) =>
  [...readFileSync(join(repositoryRoot, page), 'utf8').matchAll(/```sh\n(.*?)```(?:\n\n```text\n(.*?)```)?/gs)].filter(
    ([, script]) => !script.includes('./dev '),
  );

for (const page of pages.filter((name) => extractExamples(name).length)) {
  test(`the examples in ${page} work`, async (t) => {
    const server = await new Server().startProcess();
    t.after(() => server.stopAndDeleteFiles());
    mkdirSync(join(server.directory, 'build'));
    symlinkSync(binaryPath, join(server.directory, 'build/passbook'));
    symlinkSync(join(repositoryRoot, 'examples'), join(server.directory, 'examples'));
    writeFileSync(join(server.directory, 'model.onnx'), makeTransformer(1, 16));
    for (const [, script, expected] of extractExamples(page)) {
      const strict = `set -eo pipefail; PATH=$PWD/build:$PATH; curl() { command curl -sS --noproxy '*' --fail "$@"; }\n`;
      const options = { cwd: server.directory, encoding: 'utf8', env: { PATH: process.env.PATH } };
      const { status, stdout, stderr } = spawnSync(
        'bash',
        ['-c', strict + script.replaceAll('http://127.0.0.1:7277', server.url)],
        options,
      );
      assert.equal(status, 0, `${script}\n${stdout}${stderr}`);
      if (expected) assert.equal(stdout, expected);
    }
    // A page may have a module that checks the files that its examples write.
    const check = new URL(`../support/pages/${basename(page, '.md')}.mjs`, import.meta.url);
    if (existsSync(check)) await (await import(check)).default(server.directory);
  });
}

test('every link between pages resolves to a file', () => {
  for (const page of pages)
    for (const [, target] of readFileSync(join(repositoryRoot, page), 'utf8').matchAll(
      /\]\((?!https:)([^)#]+)[^)]*\)/g,
    ))
      assert.ok(existsSync(join(repositoryRoot, page, '..', target)), `${page}: ${target}`);
});
