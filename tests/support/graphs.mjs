// Constructors for JSON graphs, and seeded random numbers.

export const makeTensor = (name, shape, dtype = 'float32') => ({ name, dtype, shape });
export const makeNode = (name, op, inputs, attrs, overrides) => ({ name, op, inputs, attrs, ...overrides });
export const makeLiteral = (values, shape, dtype = 'float32') => ({ dtype, shape, values });
export const makeConstant = (name, values, shape, dtype) =>
  makeNode(name, 'Const', [], { value: makeLiteral(values, shape, dtype) });
export const makeScalar = (name, value, dtype) => makeConstant(name, [value], [], dtype);
export const makeInt64Vector = (name, values) => makeConstant(name, values, [values.length], 'int64');
export const makeGraph = (inputs, nodes, outputs, overrides) => ({ inputs, nodes, outputs, ...overrides });
export const makeIfNode = (name, condition, thenBranch, elseBranch, overrides) =>
  makeNode(name, 'If', [condition], {}, { graphs: { then_branch: thenBranch, else_branch: elseBranch }, ...overrides });
export const countElements = (shape) => shape.reduce((product, size) => product * size, 1);

export class Random {
  constructor(seed) {
    this.state = (seed * 48271 + 12345) % 2147483647;
  }

  // Returns a number in [0, 1).
  nextFloat() {
    this.state = (this.state * 48271) % 2147483647;
    return this.state / 2147483647;
  }

  // Returns an integer from `low` to `high`, inclusive.
  nextInteger(low, high) {
    return low + Math.floor(this.nextFloat() * (high - low + 1));
  }

  nextBoolean(probability) {
    return this.nextFloat() < probability;
  }

  pickItem(items) {
    return items[this.nextInteger(0, items.length - 1)];
  }

  shuffleItems(items) {
    return items
      .map((item) => [this.nextFloat(), item])
      .sort((a, b) => a[0] - b[0])
      .map(([, item]) => item);
  }

  nextFloats(length, low = -1, high = 1) {
    return Array.from({ length }, () => low + this.nextFloat() * (high - low));
  }
}

// Returns a constant whose values depend only on `name` and `shape`.
export function makeWeights(name, shape, low, high) {
  const seed = [...name].reduce((sum, character) => (sum * 31 + character.charCodeAt(0)) % 65521, countElements(shape));
  return makeConstant(name, new Random(seed).nextFloats(countElements(shape), low, high), shape);
}
