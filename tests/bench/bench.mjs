// ./dev bench [SECTION|MODEL.onnx ...]. docs/performance.md explains the method.
import { readdirSync, rmSync } from 'node:fs';
import { basename } from 'node:path';
import { scratchDirectory } from './harness.mjs';
import { compareOptimisers } from './peers.mjs';

// Each section's default export is a function that resolves to the rows of a table.
const sections = readdirSync(new URL('sections', import.meta.url)).map((file) => basename(file, '.mjs'));

function printTable(rows) {
  const columns = [...new Set(rows.flatMap(Object.keys))];
  const formatCell = (value) =>
    typeof value === 'number' && !Number.isInteger(value) ? String(Number(value.toPrecision(3))) : (value ?? '');
  for (const cells of [
    columns,
    columns.map(() => '---'),
    ...rows.map((row) => columns.map((column) => formatCell(row[column]))),
  ])
    console.log(`| ${cells.join(' | ')} |`);
  console.log();
}

try {
  const args = process.argv.length > 2 ? process.argv.slice(2) : sections;
  for (const name of args.filter((argument) => sections.includes(argument))) {
    const { default: measureSection } = await import(`./sections/${name}.mjs`);
    console.log(`## ${name}\n`);
    printTable(await measureSection());
  }
  const rows = [];
  for (const path of args.filter((argument) => !sections.includes(argument))) rows.push(await compareOptimisers(path));
  if (rows.length) printTable(rows);
} finally {
  rmSync(scratchDirectory, { recursive: true });
}
