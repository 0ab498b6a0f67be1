// Times every query in the manual's examples, in milliseconds, on the benchmark graph after `simplify`.
import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { repositoryRoot } from '../../support/server.mjs';
import { uploadModel } from '../harness.mjs';
import { measureAcrossSettings } from '../settings.mjs';

const pages = ['README.md', ...readdirSync(join(repositoryRoot, 'docs')).map((name) => `docs/${name}`)].filter((page) =>
  page.endsWith('.md'),
);
const steps = {
  '(submit)': ({ server, path }) => uploadModel(server, path),
  '(simplify)': ({ server }) => server.runPasses('g', 'simplify'),
  '(start the SQL process)': ({ server }) => server.querySql('SELECT 1'),
};

for (const page of pages) {
  const queries = [...readFileSync(join(repositoryRoot, page), 'utf8').matchAll(/(["'])\s*((?:SELECT|WITH)\s.*?)\1/gs)];
  for (const query of queries.flatMap(([, , text]) => text.split(';'))) {
    const sql = query
      .trim()
      .replace(/\s+/g, ' ')
      .replace(/(graph = )('[^']*'|:\w+)/g, "$1'g'")
      .replaceAll('?', "'g'");
    steps[`${page.replace('docs/', '')}: \`${sql.match(/FROM \w+/)[0]}\`, ${sql.slice(7, 32)}…`] = ({ server }) =>
      server.querySql(sql);
  }
}

export default () => measureAcrossSettings('query', steps);
