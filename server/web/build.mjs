// Bundles src/ into page/, whose files server/api/embedded_files.c embeds.
import { readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { build } from 'esbuild';

/** @param {string[]} inputs The paths of the bundled files. */
function readLicences(inputs) {
  const directories = new Set(inputs.flatMap((path) => path.match(/^node_modules\/(@[^/]+\/)?[^/]+/)?.[0] ?? []));
  return [...directories].sort().map((directory) => {
    const file = readdirSync(directory).find((name) => name.startsWith('LICENSE'));
    return `== ${directory.replace('node_modules/', '')}\n\n${readFileSync(join(directory, String(file)), 'utf8')}`;
  });
}

const { metafile } = await build({
  entryPoints: ['main.tsx', 'worker/worker.ts', 'styles/page.css', 'index.html', 'icon.svg'].map(
    (name) => `src/${name}`,
  ),
  loader: { '.html': 'copy', '.svg': 'copy' },
  outdir: 'page',
  format: 'esm',
  bundle: true,
  minify: true,
  legalComments: 'none',
  metafile: true,
});
writeFileSync('page/licences.txt', readLicences(Object.keys(metafile.inputs)).join('\n'));
