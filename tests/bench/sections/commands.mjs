// Times every subcommand, in milliseconds, on the database file. Each is a new process that loads its graph from the
// rows.
import { execFileSync } from 'node:child_process';
import { binaryPath, Server } from '../../support/server.mjs';
import { measureAcrossSettings, requireSteps } from '../settings.mjs';

const steps = {};

function runCommand(server, args) {
  execFileSync(binaryPath, args, { cwd: server.directory, stdio: ['ignore', 'ignore', 'inherit'] });
}

// In a command line, FILE is the model path and FIRST is the version that submitting the model creates.
for (const line of [
  'submit FILE --name g',
  'run-pass g -p simplify',
  'run FILE -p simplify -o out.onnx',
  'show g',
  'export g -o out.onnx',
  'outline g',
  'diff g',
  'compare g --from FIRST',
  'bisect g --from FIRST',
  'revert g FIRST',
  'fork g copy',
  'node g 1000',
  'blame g weight.5',
  'weights g 2',
  'history g',
  'list',
  'runs',
  'sql VALUES(1)',
  'save-pipeline p -p simplify',
  'pipeline p',
  'pipelines',
  'retire-pipeline p',
  'check g',
  'check settings --replay',
  'backup copy.db',
  'delete g',
  'gc',
  'passes',
  'whoami',
  'health',
  'metrics',
  'openapi',
  'completion bash',
  'manual',
  'token list',
]) {
  steps[line] = ({ server, path, first, nodes }) =>
    // ONNX Runtime needs minutes to load the largest graph.
    (nodes <= 20000 || !/^(compare|bisect)/.test(line)) &&
    runCommand(
      server,
      line.split(' ').map((argument) => ({ FILE: path, FIRST: String(first) })[argument] ?? argument),
    );
}

steps['cancel of a run that has ended'] = ({ server }) => server.runCli('cancel', '1', '--url', server.url);
steps['serve until it listens, and stop'] = async ({ server }) =>
  (await new Server().startProcess({ options: ['--db', server.db] })).stopAndDeleteFiles();

export default function measureCommands() {
  const subcommands = String(execFileSync(binaryPath, ['--help'])).match(/(?<=^ {2})[a-z-]+/gm);
  requireSteps(steps, subcommands);
  return measureAcrossSettings('command', steps);
}
