// Writes GraphEngine's ModelDef in each of its encodings. A model is an object in ATC's JSON format.
import { execFileSync } from 'node:child_process';
import { mkdirSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { encodeField } from './onnx.mjs';

// Each field's number and, for a message, its type.
const makeAttributeField = (number) => [number, 'entry'];
export const schema = {
  model: { name: [1], version: [2], graph: [7, 'graph'], attr: makeAttributeField(11) },
  graph: { name: [1], output: [5], op: [6, 'op'], attr: makeAttributeField(11) },
  op: {
    name: [1],
    type: [2],
    input: [5],
    attr: makeAttributeField(10),
    id: [21],
    stream_id: [22],
    output_i: [29],
    input_desc: [33, 'desc'],
    output_desc: [34, 'desc'],
    subgraph_name: [35],
    novelty: [90],
  },
  desc: {
    dtype: [2],
    shape: [3, 'shape'],
    layout: [4],
    attr: makeAttributeField(5),
    size: [10],
    weight_size: [11],
    data_offset: [18],
  },
  shape: { dim: [1] },
  entry: { key: [1], value: [2, 'value'] },
  value: {
    list: [1, 'list'],
    s: [2],
    i: [3],
    f: [4],
    b: [5],
    func: [10, 'func'],
    t: [12, 'tensor'],
    g: [13, 'graph'],
    list_list_int: [14, 'rows'],
  },
  list: { s: [2], i: [3], f: [4] },
  func: { name: [1], attr: makeAttributeField(2) },
  tensor: { desc: [1, 'desc'], data: [2] },
  rows: { list_list_i: [1, 'row'] },
  row: { list_i: [1] },
};
export const dtypes = { DT_FLOAT: 1, DT_FLOAT16: 2, DT_INT32: 7 };
const listFields = (message) =>
  Object.entries(message ?? {}).flatMap(([name, values]) =>
    values === undefined ? [] : [values].flat().map((value) => [name, value]),
  );

const escapeByte = (byte) =>
  byte < 32 || byte > 126 || byte === 34 || byte === 92
    ? `\\${byte.toString(8).padStart(3, '0')}`
    : String.fromCharCode(byte);

export function encodeText(message, type = 'model', indent = '') {
  const formatField = ([name, value]) => {
    const inner = schema[type][name][1];
    if (inner) return `${indent}${name} {\n${encodeText(value, inner, `${indent}  `)}${indent}}\n`;
    const isQuoted = name !== 'dtype' && (typeof value === 'string' || Buffer.isBuffer(value));
    return `${indent}${name}: ${isQuoted ? `"${[...Buffer.from(value)].map(escapeByte).join('')}"` : value}\n`;
  };
  return listFields(message).map(formatField).join('');
}

// A negative number takes all ten bytes.
function encodeVarint(value) {
  const bits = BigInt.asUintN(64, BigInt(value));
  return bits < 128n ? [Number(bits)] : [Number(bits & 127n) | 128, ...encodeVarint(bits >> 7n)];
}

export function encodeBinary(message, type = 'model') {
  const encodeEntry = ([name, rawValue]) => {
    const [number, inner] = schema[type][name];
    const value = name === 'dtype' ? (dtypes[rawValue] ?? rawValue) : rawValue;
    if (inner) return encodeField(number, encodeBinary(value, inner));
    if (typeof value === 'string' || Buffer.isBuffer(value)) return encodeField(number, value);
    const bytes = Buffer.from(name === 'f' ? Float32Array.of(value).buffer : encodeVarint(value));
    if (Array.isArray(message[name])) return encodeField(number, bytes);
    return Buffer.concat([Buffer.from(encodeVarint(number * 8 + (name === 'f' ? 5 : 0))), bytes]);
  };
  return Buffer.concat(listFields(message).map(encodeEntry));
}

// `width` is the byte size of the table's integers. `types` orders the partitions: 0 is the model and 1 the weights.
export function encodeOm(model, { width = 4, weights = Buffer.alloc(0), types = [0, 1, 2] } = {}) {
  const parts = types.map((type) => [encodeBinary(model), weights, Buffer.from('tasks')][type]);
  const computeOffset = (i) => Buffer.concat(parts.slice(0, i)).length;
  const numbers = [parts.length, ...parts.flatMap((part, i) => [types[i], computeOffset(i), part.length])];
  const table = width === 4 ? Uint32Array.from(numbers) : BigUint64Array.from(numbers, BigInt);
  return Buffer.concat([Buffer.from('IMOD'.padEnd(256, '\0')), Buffer.from(table.buffer), ...parts]);
}

export const makeGeAttributes = (values = {}) => Object.entries(values).map(([key, value]) => ({ key, value }));
export const makeTensorDesc = (dim = [1, 8], layout = 'NCHW', overrides) => ({
  dtype: 'DT_FLOAT',
  shape: { dim },
  layout,
  ...overrides,
});
export const makeGeOp = (name, type, input = [], values, overrides) => ({
  name,
  type,
  input,
  attr: makeGeAttributes(values),
  input_desc: input.filter((edge) => !edge.endsWith(':-1')).map(() => makeTensorDesc()),
  output_desc: type === 'NetOutput' ? [] : [makeTensorDesc()],
  ...overrides,
});
export const makeGeModel = (ops, ...subgraphs) => ({
  name: 'm',
  version: 2,
  graph: [{ name: 'main', op: ops }, ...subgraphs],
});

// `files` maps paths to models or to contents.
export function writeDump(directory, files) {
  for (const [path, model] of Object.entries(files)) {
    mkdirSync(dirname(join(directory, path)), { recursive: true });
    writeFileSync(join(directory, path), model.graph ? encodeText(model) : model);
  }
  return directory;
}

export const createTarArchive = (directory) =>
  execFileSync('tar', ['cz', '-C', directory, '.'], { maxBuffer: 1 << 30 });
