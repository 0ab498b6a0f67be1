// Every route, in milliseconds.
import { waitUntil } from '../../support/server.mjs';
import { runWithServer, uploadModel } from '../harness.mjs';
import { makeSingleNodeEdit, measureAcrossSettings, requireSteps } from '../settings.mjs';

const CONSTANT = 2;
const values = {
  '/graphs/{name}': '/graphs/g',
  '/pipelines/{name}': '/pipelines/p',
  '/nodes/{id}/statistics': `/nodes/${CONSTANT}/statistics`,
  '/nodes/{id}': '/nodes/1000',
  '{id}': '1',
  '{file}': 'main.js',
};
const steps = {};

// `makeArguments` builds the query or the body from the step's context. `simplify` creates the version after `first`.
function makeRouteStep(line, note = '', makeArguments = () => '') {
  const [method, pattern] = line.split(' ');
  const path = Object.entries(values).reduce((text, [placeholder, value]) => text.replace(placeholder, value), pattern);
  steps[`${line} ${note}`.trim()] = (context) => {
    const requestArguments = makeArguments(context);
    return (
      requestArguments !== false &&
      context.server.requestBytes(
        method,
        ...(typeof requestArguments === 'string' ? [path + requestArguments] : [path, requestArguments]),
      )
    );
  };
}

const G = '/v1/graphs/{name}';
const makeVersionRangeQuery =
  (overrides) =>
  ({ first }) =>
    `?from=${first}&to=${first + 1}${overrides}`;
// ONNX Runtime needs minutes to load the largest graph.
const makeVersionRangeBody = ({ first, nodes }) => nodes <= 20000 && { from: first, to: first + 1 };

steps[`PUT ${G}`] = ({ server, path }) => uploadModel(server, path);
steps[`PUT ${G} again`] = steps[`PUT ${G}`];
makeRouteStep(`POST ${G}/passes`, 'simplify', () => ({ passes: ['simplify'] }));
makeRouteStep(`GET ${G}`);
for (const format of ['onnx', 'bundle', 'json', 'text', 'dot'])
  makeRouteStep(`GET ${G}/export`, format, () => `?format=${format}`);
makeRouteStep(`GET ${G}/outline`);
for (const format of ['json', 'text', 'dot'])
  makeRouteStep(`GET ${G}/diff`, `of simplify, ${format}`, makeVersionRangeQuery(`&format=${format}`));
makeRouteStep(`POST ${G}/compare`, '', makeVersionRangeBody);
makeRouteStep(`POST ${G}/bisect`, '', makeVersionRangeBody);
makeRouteStep(`GET ${G}/export`, 'of an old version', ({ first }) => `?version=${first}`);
makeRouteStep(`POST ${G}/revert`, '', ({ first }) => ({ version: first }));
makeRouteStep(`POST ${G}/fork`, '', () => ({ name: 'copy' }));
steps['(use the head)'] = ({ server }) => server.exportGraph('g');
makeRouteStep(`POST ${G}/passes`, 'one-node edit', () => ({ passes: [makeSingleNodeEdit(0)] }));
makeRouteStep(`GET ${G}/diff`, 'of that edit');
makeRouteStep(`GET ${G}/diff`, 'to another graph', () => '?other=copy');
makeRouteStep(`GET ${G}/nodes/{id}`);
makeRouteStep(`GET ${G}/nodes/{id}/statistics`);
makeRouteStep(`GET ${G}/blame`, 'by name', () => '?node=weight.5');
makeRouteStep(`GET ${G}/history`);
makeRouteStep('POST /v1/sql', '', () => ({ sql: 'SELECT 1' }));
makeRouteStep('PUT /v1/pipelines/{name}', '', () => ({ passes: ['simplify'] }));
for (const path of [
  '/v1/graphs',
  '/v1/runs',
  '/v1/runs/{id}',
  '/v1/pipelines',
  '/v1/pipelines/{name}',
  '/v1/pipelines/{name}/history',
  '/v1/passes',
  '/v1/health',
  '/v1/session',
  '/v1/openapi.json',
  '/metrics',
  '/',
  '/page/{file}',
])
  makeRouteStep(`GET ${path}`);
makeRouteStep('DELETE /v1/pipelines/{name}');
steps['POST /v1/runs/{id}/cancel with its start'] = async ({ server }) => {
  const { run } = await server.requestJson(
    'POST',
    '/v1/graphs/g/passes',
    { passes: Array(1000).fill('simplify') },
    { Prefer: 'respond-async' },
  );
  await server.requestBytes('POST', `/v1/runs/${run}/cancel`);
  await waitUntil(async () => (await server.requestJson('GET', `/v1/runs/${run}`)).status === 'cancelled');
};
makeRouteStep('POST /v1/check', 'of the graph', () => ({ graph: 'g' }));
makeRouteStep(`DELETE ${G}`);
makeRouteStep('POST /v1/gc', '', () => ({}));

export default async function measureRoutes() {
  const { paths } = await runWithServer((server) => server.requestJson('GET', '/v1/openapi.json'));
  requireSteps(
    steps,
    Object.entries(paths).flatMap(([path, methods]) =>
      Object.keys(methods).map((method) => `${method.toUpperCase()} ${path}`),
    ),
  );
  return measureAcrossSettings('route', steps);
}
