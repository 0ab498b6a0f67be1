// Measures the programs that transform a model from file to file in a process of their own.
import { execFileSync } from 'node:child_process';
import { rmSync } from 'node:fs';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { binaryPath } from '../support/server.mjs';
import { scratchDirectory } from './harness.mjs';

// Returns the milliseconds of `passbook run --db :memory:` with the options `passOptions`, start-up included.
export function measureInMemory(path, passOptions) {
  const outputPath = join(scratchDirectory, 'in-memory.onnx');
  rmSync(outputPath, { force: true });
  const command = [binaryPath, 'run', path, ...passOptions, '-o', outputPath, '--db', ':memory:'];
  // A shell times the command, since forking this large process takes longer than the command itself.
  const script = 'TIMEFORMAT=%3R; { time "$@" >/dev/null 2>&3; } 3>&2 2>&1';
  return (
    1000 * Number(execFileSync('bash', ['-c', script, 'bash', ...command], { env: { ...process.env, LC_ALL: 'C' } }))
  );
}

// Returns the milliseconds of npm's onnxsim, without its start-up.
export function measureOnnxsim(path, outputPath) {
  const script = fileURLToPath(new URL('onnxsim/simplify.mjs', import.meta.url));
  const printed = execFileSync(process.execPath, [script, path, outputPath], { stdio: ['ignore', 'pipe', 'ignore'] });
  return Number(String(printed).trim().split('\n').at(-1));
}
