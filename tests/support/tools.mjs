// The optional programs that some tests need. Without one those tests are skipped, except in CI, where they fail.
import { spawnSync } from 'node:child_process';
import { mkdtempSync, rmSync } from 'node:fs';
import { homedir, tmpdir } from 'node:os';
import { join } from 'node:path';
import { binaryPath, repositoryRoot } from './server.mjs';

// The directory in which ./dev installs the optional programs.
const tools = join(process.env.XDG_CACHE_HOME || join(homedir(), '.cache'), 'passbook/tools');
const getSkipReason = (isInstalled, programName) => !isInstalled && !process.env.CI && `needs ${programName}`;

export const litestreamPath = ['litestream', join(tools, 'bin/litestream')].find(
  (path) => !spawnSync(path, ['version']).error,
);
export const litestreamSkipReason = getSkipReason(litestreamPath, 'Litestream');

function hasRuntime() {
  const cwd = mkdtempSync(join(tmpdir(), 'passbook-test-'));
  spawnSync(binaryPath, ['submit', join(repositoryRoot, 'examples/classifier.json'), '--db', 'a.db'], { cwd });
  const { stderr } = spawnSync(binaryPath, ['compare', 'classifier', '--db', 'a.db'], { cwd });
  rmSync(cwd, { recursive: true });
  return !stderr.includes('libonnxruntime-dev');
}

export const runtimeSkipReason = getSkipReason(hasRuntime(), 'ONNX Runtime');
