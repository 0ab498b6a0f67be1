// simplify.mjs INPUT OUTPUT: runs npm's onnxsim from file to file, and prints the milliseconds on the last line.
// It is a package of its own, so that only `./dev bench` installs it.
import { readFileSync, writeFileSync } from 'node:fs';
import { simplify, versions } from 'onnxsim';

const [inputPath, outputPath] = process.argv.slice(2);
// Loads the WebAssembly module, which is not timed.
await versions();
const start = performance.now();
writeFileSync(outputPath, (await simplify(readFileSync(inputPath))).model);
console.log(performance.now() - start);
