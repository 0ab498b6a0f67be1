// Interprets kernels as loop nests, from their offsets, extents and strides alone. This is the reference for
// properties that an ONNX export cannot show. It fails on any access that is out of bounds or leaves elements
// unwritten.
import assert from 'node:assert/strict';
import { countElements } from './graphs.mjs';
import { assertSameOutputs, createFeed, runModel } from './runtime.mjs';

const operators = {
  Abs: Math.abs,
  Add: (a, b) => a + b,
  And: (a, b) => a && b,
  Broadcast: (a) => a,
  Cast: (a) => a,
  Cos: Math.cos,
  Div: (a, b) => a / b,
  Exp: Math.exp,
  Identity: (a) => a,
  Less: (a, b) => a < b,
  LessOrEqual: (a, b) => a <= b,
  Log: Math.log,
  Max: Math.max,
  Mul: (a, b) => a * b,
  Neg: (a) => -a,
  Reciprocal: (a) => 1 / a,
  Relu: (a) => Math.max(a, 0),
  Sigmoid: (a) => 1 / (1 + Math.exp(-a)),
  Sin: Math.sin,
  Sqrt: Math.sqrt,
  Sub: (a, b) => a - b,
  Tanh: Math.tanh,
  Where: (condition, a, b) => (condition ? a : b),
  Xor: (a, b) => a !== b,
};
const computeSum = (elements) => elements.reduce((sum, element) => sum + element, 0);
const reductions = {
  sum: computeSum,
  mean: (elements) => computeSum(elements) / elements.length,
  max: (elements) => Math.max(...elements),
  min: (elements) => Math.min(...elements),
  prod: (elements) => elements.reduce((product, element) => product * element, 1),
};
const arrayConstructors = {
  float32: (elements) => Float32Array.from(elements),
  int32: (elements) => Int32Array.from(elements),
  int64: (elements) => BigInt64Array.from(elements, BigInt),
  bool: (elements) => Uint8Array.from(elements),
};
// Elements of other dtypes are exact as doubles.
const converters = { float32: Math.fround, int32: Math.trunc, int64: Math.trunc, bool: (value) => (value ? 1 : 0) };
const parseNumber = (value) => Number({ inf: Infinity, '-inf': -Infinity }[value] ?? value);
const sizeFunctions = { min: Math.min, max: Math.max, broadcast: (a, b) => (a === 1 ? b : a) };

// Evaluates a size such as "2*((n+1)//2)".
function evaluateSize(size, symbols) {
  const tokens = String(size).match(/\/\/|[\w.]+|\S/g);
  const acceptToken = (token) => tokens[0] === token && tokens.shift();
  const consumeDelimiter = (value) => tokens.shift() && value;
  const parseFactor = () => {
    if (acceptToken('-')) return -parseFactor();
    if (acceptToken('(')) return consumeDelimiter(parseSum());
    const token = tokens.shift();
    return acceptToken('(')
      ? sizeFunctions[token](consumeDelimiter(parseSum()), consumeDelimiter(parseSum()))
      : (symbols[token] ?? Number(token));
  };
  const parseProduct = () => {
    let value = parseFactor();
    while (['*', '//'].includes(tokens[0]))
      value = tokens.shift() === '*' ? value * parseFactor() : Math.floor(value / parseFactor());
    return value;
  };
  const parseSum = () => {
    let value = parseProduct();
    while (['+', '-'].includes(tokens[0])) value += tokens.shift() === '+' ? parseProduct() : -parseProduct();
    return value;
  };
  const value = parseSum();
  assert.ok(Number.isInteger(value), `cannot evaluate the size ${size}`);
  return value + 0;
}

const getPortName = (port) => port.name ?? port;
const listOutputPorts = (item) => item.outputs ?? [item.name];
const getListAttribute = (attr) => attr.value ?? (attr.type ? [] : attr);
const computeOffset = (index, strides) => index.reduce((sum, coordinate, i) => sum + coordinate * strides[i], 0);
const listIndices = (extents) =>
  extents.reduce(
    (all, extent) => all.flatMap((index) => Array.from({ length: extent }, (_, i) => [...index, i])),
    [[]],
  );

class LoopNest {
  constructor(body, symbols, hasNominalSizes) {
    this.evaluateSize = (size) => evaluateSize(size, symbols);
    this.axes = getListAttribute(body.attrs.axes);
    this.sizes = getListAttribute(body.attrs.sizes).map(this.evaluateSize);
    this.hasNominalSizes = hasNominalSizes;
    const equalSizes = getListAttribute(body.attrs.equal_sizes ?? []);
    for (let i = 0; i < equalSizes.length; i += 2)
      assert.equal(this.evaluateSize(equalSizes[i]), this.evaluateSize(equalSizes[i + 1]), `equal_sizes[${i}] differs`);
  }

  getAccessPattern({ attrs }) {
    const listedAxes = attrs.axes ? getListAttribute(attrs.axes) : this.axes;
    const mapToLoopAxes = (list, missing) =>
      this.axes.map((axis) => this.evaluateSize(getListAttribute(list)[listedAxes.indexOf(axis)] ?? missing));
    const [extents, strides] = [mapToLoopAxes(attrs.extents, 1), mapToLoopAxes(attrs.strides, 0)];
    assert.ok(
      this.hasNominalSizes || extents.includes(0) || extents.every((extent, i) => extent <= Math.max(this.sizes[i], 1)),
      `extents ${extents} exceed the loop sizes ${this.sizes}`,
    );
    return { extents, strides };
  }

  // A tensor is its extents, and a function from an index to its element.
  static createTensor(extents, computeElement, dtype = 'float32') {
    const elements = new Map(
      listIndices(extents).map((index) => [String(index), converters[dtype](computeElement(index))]),
    );
    const findElement = (index) => elements.get(String(index.map((i, axis) => (extents[axis] === 1 ? 0 : i))));
    return {
      extents,
      getElement: (index) => findElement(index) ?? assert.fail(`index ${index} is outside the extents ${extents}`),
    };
  }

  static getConcatElement(parts, axis, index) {
    const localIndex = [...index];
    for (const part of parts) {
      if (localIndex[axis] < part.extents[axis]) return part.getElement(localIndex);
      localIndex[axis] -= part.extents[axis];
    }
    assert.fail(`Concat index ${index} is beyond the operands on axis ${axis}`);
  }

  buildOutput(port, { value, extents, strides }) {
    const dims = port.shape.map(this.evaluateSize);
    const data = Array(countElements(dims));
    assert.equal(countElements(extents), data.length);
    for (const index of listIndices(extents)) data[computeOffset(index, strides)] = value.getElement(index);
    assert.equal(Object.keys(data).length, countElements(dims), `the Store to ${port.name} leaves elements unwritten`);
    return { type: port.dtype, dims, data: arrayConstructors[port.dtype](data) };
  }

  static reduceElements({ reduction, axes }, operand, index) {
    const reducedAxes = getListAttribute(axes);
    const offsets = listIndices(operand.extents.map((extent, axis) => (reducedAxes.includes(axis) ? extent : 1)));
    return reductions[reduction](offsets.map((offset) => operand.getElement(index.map((i, axis) => i + offset[axis]))));
  }

  // Returns what an IndexedLoad adds to its address.
  getIndexOffset(attrs, value) {
    const size = this.evaluateSize(attrs.index_size);
    assert.ok(value >= -size && value < size, `the index ${value} is outside the size ${size}`);
    return (value < 0 ? value + size : value) * this.evaluateSize(attrs.index_stride);
  }

  // Returns the function from an index to the element of a node's result.
  createElementFunction({ op, attrs = {}, outputs: [port] }, operands, { extents, strides }) {
    const offset = this.evaluateSize(attrs.offset ?? 0);
    const getAddress = (index) => offset + computeOffset(index, strides);
    const loadElement = (address) =>
      Number(operands[0].data[address] ?? assert.fail(`the Load of ${port.name} is out of bounds at ${address}`));
    if (op === 'Iota') return getAddress;
    if (op === 'Load') return (index) => loadElement(getAddress(index));
    if (op === 'IndexedLoad')
      return (index) => loadElement(getAddress(index) + this.getIndexOffset(attrs, operands[1].getElement(index)));
    if (op === 'Reduce') return (index) => LoopNest.reduceElements(attrs, operands[0], index);
    if (op !== 'Concat') return (index) => operators[op](...operands.map((operand) => operand.getElement(index)));
    const axis = (attrs.axis + extents.length) % extents.length;
    for (const part of operands.filter((operand) => operand.extents[axis] && !extents.includes(0)))
      assert.deepEqual(part.extents.with(axis, extents[axis]), extents);
    return (index) => LoopNest.getConcatElement(operands, axis, index);
  }

  runNode(node, operands) {
    const [port] = listOutputPorts(node);
    if (node.op === 'Output') return this.buildOutput(port, operands[0]);
    if (node.op === 'Const') {
      const { dtype, values } = node.attrs.value;
      return LoopNest.createTensor(
        this.axes.map(() => 1),
        () => parseNumber(values[0]),
        dtype,
      );
    }
    const pattern = this.getAccessPattern(port);
    if (node.op === 'Store') return { value: operands[0], ...pattern };
    return LoopNest.createTensor(pattern.extents, this.createElementFunction(node, operands, pattern), port.dtype);
  }
}

const listInputs = (scope) => [
  ...scope.inputs.map((port, index) => ({ index, ...(port.name ? port : { name: port }) })),
  ...scope.nodes
    .filter(({ op }) => op === 'Data')
    .map(({ attrs, outputs: [port] }) => ({ ...attrs, ...port, name: getPortName(port) })),
];

// Sets `symbols` from a kernel's operands, and checks that each buffer has the shape that it declares.
function bindSymbols(kernelBody, operands, symbols) {
  const inputs = listInputs(kernelBody);
  for (const { index, shape, attrs } of inputs) {
    const { dims, data } = operands[index];
    const actualSizes = [...dims, ...(attrs?.sizes ? Array.from(data, Number) : [])];
    for (const [i, size] of [...shape, ...getListAttribute(attrs?.sizes ?? [])].entries())
      if (/^[a-z_][\w.]*$/i.test(size)) symbols[size] = actualSizes[i];
  }
  for (const { index, name, shape } of inputs)
    assert.deepEqual([name, shape.map((size) => evaluateSize(size, symbols))], [name, operands[index].dims]);
}

const decodeElements = ({ dtype, data }) =>
  new (arrayConstructors[dtype]([]).constructor)(Uint8Array.from(Buffer.from(data, 'base64')).buffer);

function runOutsideKernel({ op, attrs, graphs }, operands, symbols, options) {
  if (op === 'Const') return [{ dims: attrs.value.shape, data: attrs.value.values ?? decodeElements(attrs.value) }];
  return op === 'Identity' ? operands : runScope(graphs.body, operands, symbols, options);
}

// Runs the nodes of `scope`, which must be in topological order, and returns its results.
function runScope(scope, operands, symbols, options) {
  if (scope.attrs?.sizes) bindSymbols(scope, operands, symbols);
  const nest = scope.attrs?.sizes && new LoopNest(scope, symbols, options.hasNominalSizes);
  const values = new Map(listInputs(scope).map(({ name, index }) => [name, operands[index]]));
  for (const item of scope.nodes.filter(({ op }) => !['Data', 'NoOp'].includes(op))) {
    const operandValues = (item.inputs ?? []).map((port) => values.get(getPortName(port)));
    const results = nest
      ? [nest.runNode(item, operandValues)]
      : runOutsideKernel(item, operandValues, symbols, options);
    for (const [i, port] of listOutputPorts(item).entries()) values.set(getPortName(port), results[i]);
  }
  if (!nest) return scope.outputs.map((port) => values.get(getPortName(port)));
  const outputs = scope.nodes.filter(({ op, attrs }) => op === 'Output' && attrs?.index >= 0);
  return outputs.sort((a, b) => a.attrs.index - b.attrs.index).map((item) => values.get(getPortName(item.outputs[0])));
}

// Runs a JSON graph whose root contains only kernels and fused graphs. `symbols` maps each symbol to its value. Unless
// `options.hasNominalSizes` is set, every extent must be within the size of its axis.
export function interpretModel(model, feed, symbols = {}, options = {}) {
  const results = runScope(
    model,
    model.inputs.map(({ name }) => feed[name]),
    { ...symbols },
    options,
  );
  return Object.fromEntries(model.outputs.map((port, i) => [getPortName(port), results[i]]));
}

// Inputs for a model whose shapes may hold expressions.
export function createSymbolicFeed(model, symbols, seed) {
  const inputs = model.inputs.map((input) => ({
    ...input,
    shape: input.shape.map((size) => evaluateSize(size, symbols)),
  }));
  return createFeed({ inputs }, {}, seed);
}

// Checks that the graph's head gives `expected` both as a loop nest and as an ONNX export.
export async function assertKernelOutputs(server, name, feed, symbols, expected) {
  assertSameOutputs(interpretModel(JSON.parse(await server.exportGraph(name, 'json')), feed, symbols), expected);
  assertSameOutputs((await runModel(await server.exportGraph(name), feed))[0], expected);
}
