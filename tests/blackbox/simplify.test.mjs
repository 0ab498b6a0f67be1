// For each rule of simplify, graphs to which it must apply and graphs to which it must not. A case is [inputs, nodes,
// the remaining operators, options]; the last node is the output.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import {
  makeConstant,
  makeGraph,
  makeIfNode,
  makeInt64Vector,
  makeLiteral,
  makeNode,
  makeScalar,
  makeTensor,
  makeWeights,
} from '../support/graphs.mjs';
import { assertRewrite } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const makeInputs = (...shape) => [makeTensor('x', shape)];
const flag = makeTensor('flag', [], 'bool');
const makeSubgraph = (...nodes) => makeGraph([], nodes, [nodes.at(-1).name]);
const makeTransposeNode = (name, input, ...perm) => makeNode(name, 'Transpose', [input], { perm });
const makeCastNode = (name, input, to) => makeNode(name, 'Cast', [input], { to });
const makeConcatNode = (name, axis, ...inputs) => makeNode(name, 'Concat', inputs, { axis });
const makeNodesWithInts = (name, op, input, ...lists) => [
  ...lists.map((list, i) => makeInt64Vector(`${name}.${i}`, list)),
  makeNode(name, op, [input, ...lists.map((_, i) => `${name}.${i}`)]),
];
const makeNodesWithScalar = (name, op, input, value) => [
  makeScalar(`${name}.c`, value),
  makeNode(name, op, [input, `${name}.c`]),
];
const makeSizeNodes = (name, input, axis) => [
  makeNode(`${name}.s`, 'Shape', [input]),
  makeScalar(`${name}.i`, axis, 'int64'),
  makeNode(`${name}.g`, 'Gather', [`${name}.s`, `${name}.i`]),
  ...makeNodesWithInts(name, 'Unsqueeze', `${name}.g`, [0]),
];
// The even rows of x, and their even columns.
const evenRows = [
  ...makeNodesWithInts('a', 'Slice', 'x', [0], [4], [0], [2]),
  ...makeNodesWithInts('b', 'Slice', 'a', [0], [6], [1], [2]),
];
const makeConvNodes = (input, attrs, shape = [4, 2, 3, 3]) => [
  makeWeights('w', shape),
  makeNode('c', 'Conv', [input, 'w'], attrs),
];
const makeBatchNormNodes = (input, channels) => [
  ...['scale', 'bias', 'mean'].map((name) => makeWeights(name, [channels])),
  makeWeights('var', [channels], 0.5, 2),
  makeNode('bn', 'BatchNormalization', [input, 'scale', 'bias', 'mean', 'var']),
];
const makeMeanNodes = (name, input, axis = -1) => makeNodesWithInts(name, 'ReduceMean', input, [axis]);
const makeDeviationNodes = (input, axis) => [
  ...makeNodesWithScalar('sq', 'Pow', input, 2),
  ...makeMeanNodes('v', 'sq', axis),
  ...makeNodesWithScalar('e', 'Add', 'v', 1e-5),
  makeNode('dev', 'Sqrt', ['e']),
];
const makeLayerNormNodes = (axis) => [
  ...makeMeanNodes('m', 'x', axis),
  makeNode('d', 'Sub', ['x', 'm']),
  ...makeDeviationNodes('d', axis),
  makeNode('n', 'Div', ['d', 'dev']),
  makeWeights('g', [4]),
  makeNode('s', 'Mul', ['n', 'g']),
  makeWeights('b', [4]),
  makeNode('y', 'Add', ['s', 'b']),
];
const rmsNorm = [
  ...makeDeviationNodes('x'),
  makeNode('r', 'Reciprocal', ['dev']),
  makeNode('n', 'Mul', ['x', 'r']),
  makeWeights('g', [4]),
  makeNode('y', 'Mul', ['g', 'n']),
];
const makeGeluNodes = (root) => [
  ...makeNodesWithScalar('d', 'Div', 'x', root),
  makeNode('erf', 'Erf', ['d']),
  ...makeNodesWithScalar('a', 'Add', 'erf', 1),
  makeNode('m', 'Mul', ['x', 'a']),
  ...makeNodesWithScalar('y', 'Mul', 'm', 0.5),
];
const tanhGelu = [
  ...makeNodesWithScalar('p', 'Pow', 'x', 3),
  ...makeNodesWithScalar('q', 'Mul', 'p', 0.044715),
  makeNode('s', 'Add', ['x', 'q']),
  ...makeNodesWithScalar('u', 'Mul', 's', Math.sqrt(2 / Math.PI)),
  makeNode('t', 'Tanh', ['u']),
  ...makeNodesWithScalar('a', 'Add', 't', 1),
  ...makeNodesWithScalar('h', 'Mul', 'x', 0.5),
  makeNode('y', 'Mul', ['h', 'a']),
];
const makeRampNodes = (top) => [
  ...makeNodesWithScalar('a', 'Add', 'x', 3),
  makeScalar('low', 0),
  makeScalar('top', top),
  makeNode('r', 'Clip', ['a', 'low', 'top']),
];
const makeHardSwishNodes = (top) => [
  ...makeRampNodes(top),
  makeNode('m', 'Mul', ['x', 'r']),
  ...makeNodesWithScalar('y', 'Div', 'm', 6),
];
const makeEluFunctions = (opsets) => ({
  functions: [
    makeGraph(['a'], [makeNode('b', 'Elu', ['a'], { alpha: { type: 'float', ref: 'slope' } })], ['b'], {
      name: 'F',
      domain: 'local',
      defaults: { slope: { type: 'float', value: 3 } },
      opsets,
    }),
  ],
});
const makeCallNode = (name, input, attrs) => makeNode(name, 'F', [input], attrs, { domain: 'local' });
const makeConditionalNode = (name, input) =>
  makeIfNode(
    name,
    'flag',
    makeSubgraph(makeNode(`${name}.t`, 'Exp', [input])),
    makeSubgraph(makeNode(`${name}.e`, 'Abs', [input])),
  );
// Both initial states are filled with `fillValue`, in a shape that depends on the batch.
const createLstm = (fillValue) => [
  ...makeSizeNodes('batch', 'x', 1),
  makeInt64Vector('two', [2]),
  makeConcatNode('shape', 0, 'two', 'batch', 'two'),
  makeNode('states', 'ConstantOfShape', ['shape'], { value: makeLiteral([fillValue], [1]) }),
  makeNode('split', 'Split', ['states'], { num_outputs: 2 }, { outputs: ['h', 'c'] }),
  makeWeights('w', [1, 8, 2]),
  makeWeights('r', [1, 8, 2]),
  makeNode('y', 'LSTM', ['x', 'w', 'r', '', '', 'h', 'c'], { hidden_size: 2 }),
];

const rules = {
  'fold-constants': {
    matching: [
      [
        makeInputs(3, 2),
        [makeWeights('w', [2, 3]), makeTransposeNode('t', 'w', 1, 0), makeNode('y', 'Mul', ['x', 't'])],
        'Mul',
      ],
      [
        makeInputs(1),
        [
          makeInt64Vector('s', [300, 300]),
          makeNode('big', 'ConstantOfShape', ['s'], { value: makeLiteral([2], [1]) }),
          makeNode('sum', 'ReduceSum', ['big']),
          makeNode('y', 'Mul', ['x', 'sum']),
        ],
        'Mul',
      ],
    ],
    nonMatching: [
      [
        makeInputs(1),
        [
          makeInt64Vector('s', [300, 300]),
          makeNode('big', 'ConstantOfShape', ['s'], { value: makeLiteral([2], [1]) }),
          makeNode('y', 'Pow', ['x', 'big']),
        ],
        'ConstantOfShape Pow',
      ],
      [
        makeInputs(2),
        [
          makeConstant('q', [3, -4], [2], 'int8'),
          makeScalar('s', 0.5),
          makeNode('w', 'DequantizeLinear', ['q', 's']),
          makeNode('y', 'Mul', ['x', 'w']),
        ],
        'DequantizeLinear Mul',
      ],
      [
        makeInputs(2),
        [makeConstant('q', [3, -4], [2], 'int8'), makeCastNode('w', 'q', 1), makeNode('y', 'Mul', ['x', 'w'])],
        'Cast Mul',
      ],
      [
        makeInputs(2),
        [makeNode('r', 'RandomUniform', [], { shape: [2] }), makeNode('y', 'Add', ['x', 'r'])],
        'Add RandomUniform',
        { runs: false },
      ],
      [
        makeInputs(64, 64),
        [
          makeWeights('w', [64, 64]),
          makeTransposeNode('t', 'w', 1, 0),
          makeNode('p', 'Pow', ['t', 'x']),
          makeNode('y', 'Sub', ['p', 'w']),
        ],
        'Pow Sub Transpose',
      ],
    ],
  },
  'shape-arithmetic': {
    matching: [
      [
        makeInputs('a', 'b', 2),
        [
          makeNode('r', 'Relu', ['x']),
          ...makeSizeNodes('p', 'x', 1),
          ...makeSizeNodes('q', 'r', 0),
          makeConcatNode('y', 0, 'p', 'q'),
        ],
        'Gather Shape',
      ],
    ],
    nonMatching: [
      [
        [makeTensor('x', [null]), makeTensor('z', [null])],
        [makeNode('p', 'Shape', ['x']), makeNode('q', 'Shape', ['z']), makeNode('y', 'Sub', ['p', 'q'])],
        'Shape Shape Sub',
        { sizes: [{ 'z.0': 5 }] },
      ],
    ],
  },
  'shape-operand': {
    matching: [
      [
        makeInputs('n', 8),
        [
          ...makeSizeNodes('p', 'x', 0),
          makeInt64Vector('k', [2, 4]),
          makeConcatNode('t', 0, 'p', 'k'),
          makeNode('y', 'Reshape', ['x', 't']),
        ],
        'Reshape',
        { sizes: [{}, { n: 0 }] },
      ],
      [
        makeInputs('n', 1),
        [
          ...makeSizeNodes('p', 'x', 0),
          makeInt64Vector('k', [5]),
          makeConcatNode('t', 0, 'p', 'k'),
          makeNode('y', 'Expand', ['x', 't']),
        ],
        'Expand',
      ],
      [
        makeInputs('n', 2),
        [...makeSizeNodes('p', 'x', 0), makeInt64Vector('from', [1]), makeNode('y', 'Slice', ['x', 'from', 'p'])],
        'Slice',
      ],
    ],
    // A target of [0, 1, -1] would fail on an empty batch.
    nonMatching: [
      [
        makeInputs('n', 'm'),
        [
          makeNode('p', 'Shape', ['x'], { end: 1 }),
          makeNode('q', 'Shape', ['x'], { start: 1 }),
          makeInt64Vector('k', [1]),
          makeConcatNode('t', 0, 'p', 'k', 'q'),
          makeNode('y', 'Reshape', ['x', 't']),
        ],
        'Concat Reshape Shape Shape',
        { sizes: [{ n: 0 }] },
      ],
    ],
  },
  'no-op': {
    matching: [
      [
        makeInputs('n', 2),
        [
          ...makeNodesWithScalar('a', 'Mul', 'x', 1),
          makeCastNode('b', 'a', 1),
          ...makeNodesWithInts('c', 'Slice', 'b', [0], [2 ** 40]),
          makeNode('d', 'Dropout', ['c']),
          ...makeNodesWithInts('e', 'Pad', 'd', [0, 0, 0, 0]),
          makeNode('y', 'Exp', ['e']),
        ],
        'Exp',
      ],
    ],
    nonMatching: [
      [makeInputs(3), [makeConstant('ones', [1, 1], [2, 1]), makeNode('y', 'Mul', ['x', 'ones'])], 'Mul'],
      [makeInputs(3), makeNodesWithInts('y', 'Slice', 'x', [-1], [-9], [0], [-1]), 'Slice'],
      [makeInputs(3), makeNodesWithInts('y', 'Pad', 'x', [1, -1]), 'Pad'],
      [
        makeInputs(3),
        [
          ...makeNodesWithScalar('zero', 'Mul', 'x', 0),
          ...makeNodesWithScalar('a', 'Add', 'zero', 0),
          makeNode('y', 'Reciprocal', ['a']),
        ],
        'Add Mul Reciprocal',
      ],
    ],
  },
  'view-chain': {
    matching: [
      [
        makeInputs('n', 6),
        [
          ...makeNodesWithInts('a', 'Reshape', 'x', [0, 2, 3]),
          ...makeNodesWithInts('b', 'Unsqueeze', 'a', [-1]),
          ...makeNodesWithInts('y', 'Reshape', 'b', [0, 3, 2]),
        ],
        'Reshape',
      ],
      [
        makeInputs('n', 'm'),
        [...makeNodesWithInts('a', 'Unsqueeze', 'x', [0]), ...makeNodesWithInts('y', 'Unsqueeze', 'a', [-2])],
        'Unsqueeze',
      ],
      [
        makeInputs('n', 3),
        [
          makeScalar('i', 1, 'int64'),
          makeNode('g', 'Gather', ['x', 'i'], { axis: 1 }),
          ...makeNodesWithInts('y', 'Unsqueeze', 'g', [1]),
        ],
        'Gather',
      ],
      [makeInputs('n', 3), [...makeMeanNodes('m', 'x'), ...makeNodesWithInts('y', 'Squeeze', 'm', [1])], 'ReduceMean'],
    ],
    nonMatching: [
      [
        makeInputs('n', 'm', 4),
        [...makeNodesWithInts('a', 'Unsqueeze', 'x', [0]), ...makeNodesWithInts('y', 'Reshape', 'a', [0, 0, 0, 2, -1])],
        'Reshape Unsqueeze',
      ],
    ],
  },
  'transpose-chain': {
    matching: [
      [makeInputs(3, 3, 3), [makeTransposeNode('a', 'x', 1, 2, 0), makeTransposeNode('y', 'a', 1, 0, 2)], 'Transpose'],
      [
        makeInputs(2, 3),
        [makeTransposeNode('a', 'x', 1, 0), makeNode('r', 'Relu', ['a']), makeTransposeNode('y', 'r', 1, 0)],
        'Relu',
      ],
      [
        makeInputs(2, 3, 4, 5),
        [
          ...makeNodesWithInts('a', 'Reshape', 'x', [6, 4, 5]),
          makeTransposeNode('t', 'a', 0, 2, 1),
          ...makeNodesWithInts('y', 'Reshape', 't', [2, 3, 5, 4]),
        ],
        'Transpose',
      ],
    ],
    nonMatching: [
      [
        makeInputs(3, 3),
        [makeTransposeNode('a', 'x', 1, 0), makeNode('r', 'Softmax', ['a']), makeTransposeNode('y', 'r', 1, 0)],
        'Softmax Transpose Transpose',
        { opset: 12 },
      ],
    ],
  },
  'cast-chain': {
    matching: [
      [makeInputs(3), [makeCastNode('a', 'x', 11), makeCastNode('y', 'a', 6)], 'Cast'],
      [makeInputs(3), [makeScalar('k', 1, 'int32'), makeNode('y', 'CastLike', ['x', 'k'])], 'Cast'],
    ],
    nonMatching: [[makeInputs(3), [makeCastNode('a', 'x', 6), makeCastNode('y', 'a', 1)], 'Cast Cast']],
  },
  'slice-chain': {
    matching: [
      [
        makeInputs('n', 9),
        [
          ...makeNodesWithInts('a', 'Slice', 'x', [1], [8], [1]),
          ...makeNodesWithInts('y', 'Slice', 'a', [2, 1], [-1, 3], [-1, 0]),
        ],
        'Slice',
      ],
      [
        makeInputs(4, 6),
        [...evenRows, ...makeNodesWithInts('c', 'Slice', 'a', [1], [6], [1], [2]), makeNode('y', 'Sub', ['b', 'c'])],
        'Slice Slice Sub',
      ],
    ],
    nonMatching: [
      [makeInputs(4, 6), [...evenRows, makeNode('y', 'Concat', ['a', 'b'], { axis: 1 })], 'Concat Slice Slice'],
      [
        makeInputs('n'),
        [...makeNodesWithInts('a', 'Slice', 'x', [1], [-1]), ...makeNodesWithInts('y', 'Slice', 'a', [1], [-1])],
        'Slice Slice',
        { sizes: [{ n: 7 }] },
      ],
    ],
  },
  'slices-to-split': {
    matching: [
      [
        makeInputs('n', 6),
        [
          ...makeNodesWithInts('a', 'Slice', 'x', [3], [6], [1]),
          ...makeNodesWithInts('b', 'Slice', 'x', [0], [3], [1]),
          makeNode('y', 'Sub', ['a', 'b']),
        ],
        'Split Sub',
      ],
    ],
    nonMatching: [
      [
        makeInputs('n', 6),
        [
          ...makeNodesWithInts('a', 'Slice', 'x', [2], [5], [1]),
          ...makeNodesWithInts('b', 'Slice', 'x', [0], [3], [1]),
          makeNode('y', 'Sub', ['a', 'b']),
        ],
        'Slice Slice Sub',
      ],
    ],
  },
  'concat-chain': {
    matching: [
      [
        makeInputs(4, 2),
        [
          makeNode('s', 'Split', ['x'], { num_outputs: 2 }, { outputs: ['p', 'q'] }),
          makeConcatNode('a', 0, 'p', 'q', 'x'),
          makeConcatNode('y', -2, 'a', 'x'),
        ],
        'Concat',
      ],
    ],
    nonMatching: [
      [
        makeInputs(2, 2),
        [makeConcatNode('a', 0, 'x', 'x'), makeConcatNode('b', 0, 'x', 'x'), makeConcatNode('y', 1, 'a', 'b')],
        'Concat Concat',
      ],
    ],
  },
  sequence: {
    matching: [
      [
        makeInputs(4, 2),
        [
          makeScalar('two', 2, 'int64'),
          makeNode('s', 'SplitToSequence', ['x', 'two']),
          makeScalar('i', -1, 'int64'),
          makeNode('y', 'SequenceAt', ['s', 'i']),
        ],
        'Split',
      ],
    ],
    nonMatching: [
      [
        makeInputs('n', 2),
        [makeNode('s', 'SplitToSequence', ['x']), makeScalar('i', 1, 'int64'), makeNode('y', 'SequenceAt', ['s', 'i'])],
        'SequenceAt SplitToSequence',
      ],
    ],
  },
  'zero-state': {
    matching: [[makeInputs(3, 'n', 2), createLstm(0), 'LSTM']],
    nonMatching: [[makeInputs(3, 'n', 2), createLstm(0.5), 'Concat ConstantOfShape LSTM Shape Split']],
  },
  negation: {
    matching: [
      [
        [...makeInputs(2), flag],
        [makeNode('n', 'Not', ['flag']), makeNode('e', 'Exp', ['x']), makeNode('y', 'Where', ['n', 'x', 'e'])],
        'Exp Where',
      ],
      [
        [...makeInputs(2), flag],
        [makeNode('n', 'Not', ['flag']), { ...makeConditionalNode('y', 'x'), inputs: ['n'] }],
        'Abs Exp If',
      ],
    ],
    nonMatching: [
      [
        makeInputs(2),
        [makeNode('n', 'Neg', ['x']), makeNode('a', 'Abs', ['n']), makeNode('y', 'Neg', ['a'])],
        'Abs Neg Neg',
      ],
    ],
  },
  'implicit-broadcast': {
    matching: [
      [
        [...makeInputs(2, 3), makeTensor('z', [3])],
        [...makeNodesWithInts('e', 'Expand', 'z', [2, 3]), makeNode('y', 'Add', ['x', 'e'])],
        'Add',
      ],
    ],
    nonMatching: [
      [
        makeInputs(3),
        [...makeNodesWithInts('e', 'Expand', 'x', [2, 3]), makeNode('y', 'Add', ['x', 'e'])],
        'Add Expand',
      ],
    ],
  },
  'scale-chain': {
    matching: [
      [
        makeInputs(3),
        [...makeNodesWithScalar('a', 'Mul', 'x', 0.3), ...makeNodesWithScalar('y', 'Div', 'a', 4)],
        'Mul',
      ],
    ],
    nonMatching: [
      [
        makeInputs(3),
        [...makeNodesWithScalar('a', 'Mul', 'x', 0.3), ...makeNodesWithScalar('y', 'Div', 'a', 0.3)],
        'Div Mul',
      ],
    ],
  },
  'constant-if': {
    matching: [
      [
        makeInputs(2),
        [
          makeNode('r', 'Size', ['x']),
          makeScalar('two', 2, 'int64'),
          makeNode('flag', 'Equal', ['r', 'two']),
          makeIfNode(
            'y',
            'flag',
            makeSubgraph(makeWeights('w', [2]), makeNode('t', 'Mul', ['x', 'w'])),
            makeSubgraph(makeNode('t', 'Abs', ['x'])),
          ),
        ],
        'Mul',
      ],
    ],
    nonMatching: [[[...makeInputs(2), flag], [makeConditionalNode('y', 'x')], 'Abs Exp If']],
  },
  'merge-ifs': {
    matching: [
      [
        [...makeInputs(2), flag],
        [
          makeNode('n', 'Neg', ['x']),
          makeConditionalNode('a', 'x'),
          makeConditionalNode('b', 'n'),
          makeNode('y', 'Sub', ['a', 'b']),
        ],
        'Abs Abs Exp Exp If Neg Sub',
      ],
    ],
    nonMatching: [
      [
        [...makeInputs(2), flag],
        [makeConditionalNode('a', 'x'), makeNode('n', 'Neg', ['a']), makeConditionalNode('y', 'n')],
        'Abs Abs Exp Exp If If Neg',
      ],
    ],
  },
  'view-into-if': {
    matching: [
      [
        [...makeInputs(2), flag],
        [
          makeIfNode(
            'a',
            'flag',
            makeSubgraph(makeNode('t', 'Identity', ['x'])),
            makeSubgraph(...makeNodesWithInts('e', 'Unsqueeze', 'x', [0])),
          ),
          ...makeNodesWithInts('y', 'Unsqueeze', 'a', [0]),
        ],
        'If Unsqueeze Unsqueeze',
      ],
    ],
    nonMatching: [
      [
        [...makeInputs(2), flag],
        [makeConditionalNode('a', 'x'), ...makeNodesWithInts('y', 'Unsqueeze', 'a', [0])],
        'Abs Exp If Unsqueeze',
      ],
    ],
  },
  'inline-functions': {
    matching: [
      [makeInputs(4), [makeCallNode('a', 'x'), makeCallNode('y', 'a', { slope: 0.5 })], 'Elu Elu', makeEluFunctions()],
    ],
    nonMatching: [[makeInputs(4), [makeCallNode('y', 'x')], 'Elu F', makeEluFunctions([{ domain: '', version: 20 }])]],
  },
  'fuse-affine': {
    matching: [
      [
        makeInputs(1, 2, 5, 5),
        [
          ...makeConvNodes('x'),
          ...makeBatchNormNodes('c', 4),
          makeWeights('k', [4, 1, 1]),
          makeNode('y', 'Sub', ['k', 'bn']),
        ],
        'Conv',
      ],
      [
        makeInputs(1, 4, 3, 3),
        [
          makeWeights('w', [4, 3, 2, 2]),
          makeNode('c', 'ConvTranspose', ['x', 'w'], { group: 2 }),
          ...makeBatchNormNodes('c', 6),
        ],
        'ConvTranspose',
      ],
      [
        makeInputs(2, 3),
        [
          makeWeights('w', [4, 3]),
          makeWeights('b', [4]),
          makeNode('g', 'Gemm', ['x', 'w', 'b'], { transB: 1, alpha: 2, beta: 3 }),
          ...makeBatchNormNodes('g', 4),
        ],
        'Gemm',
      ],
      [
        makeInputs(2, 4, 3),
        [
          makeWeights('w', [3, 4]),
          makeNode('m', 'MatMul', ['x', 'w']),
          makeWeights('b', [4]),
          makeNode('a', 'Add', ['b', 'm']),
          makeTransposeNode('t', 'a', 0, 2, 1),
          makeWeights('k', [4, 1]),
          makeNode('y', 'Mul', ['t', 'k']),
        ],
        'Add MatMul Transpose',
      ],
    ],
    nonMatching: [
      [
        makeInputs(1, 2, 6, 6),
        [...makeConvNodes('x'), makeWeights('k', [4]), makeNode('y', 'Mul', ['c', 'k'])],
        'Conv Mul',
      ],
      [
        makeInputs(1, 2, 5, 5),
        [...makeConvNodes('x'), ...makeBatchNormNodes('c', 4), makeNode('y', 'Add', ['bn', 'c'])],
        'Add BatchNormalization Conv',
      ],
      [makeInputs(1, 2, 5, 5), [...makeConvNodes('x'), ...makeNodesWithScalar('y', 'Div', 'c', 0)], 'Conv Div'],
    ],
  },
  'fuse-input-scale': {
    matching: [
      [
        makeInputs(1, 4, 5, 5),
        [
          makeWeights('k', [4, 1, 1]),
          makeNode('m', 'Mul', ['x', 'k']),
          ...makeConvNodes('m', { group: 2, pads: [1, 1, 1, 1] }),
        ],
        'Conv',
      ],
    ],
    nonMatching: [
      [
        makeInputs(1, 2, 5, 5),
        [...makeNodesWithScalar('a', 'Add', 'x', 2), ...makeConvNodes('a', { pads: [1, 1, 1, 1] })],
        'Add Conv',
      ],
    ],
  },
  'fuse-pad': {
    matching: [
      [
        makeInputs(1, 2, 5, 5),
        [
          ...makeNodesWithInts('p', 'Pad', 'x', [0, 0, 1, 2, 0, 0, 0, 1]),
          ...makeConvNodes('p', { pads: [1, 0, 0, 0] }),
        ],
        'Conv',
      ],
    ],
    nonMatching: [
      [
        makeInputs(1, 2, 5, 5),
        [...makeNodesWithInts('p', 'Pad', 'x', [0, 0, -1, 0, 0, 0, 0, 0]), ...makeConvNodes('p')],
        'Conv Pad',
      ],
      [
        makeInputs(1, 2, 5, 5),
        [
          ...makeNodesWithInts('p', 'Pad', 'x', [0, 0, 1, 1, 0, 0, 1, 1]),
          makeNode('y', 'MaxPool', ['p'], { kernel_shape: [2, 2] }),
        ],
        'MaxPool Pad',
      ],
    ],
  },
  'fuse-gemm': {
    matching: [
      [
        makeInputs(3, 'n'),
        [
          makeTransposeNode('t', 'x', 1, 0),
          makeWeights('w', [3, 4]),
          makeNode('m', 'MatMul', ['t', 'w']),
          makeWeights('b', [4]),
          makeNode('y', 'Add', ['m', 'b']),
        ],
        'Gemm',
      ],
    ],
    nonMatching: [
      [
        makeInputs(2, 3),
        [
          makeWeights('w', [3, 4]),
          makeNode('m', 'MatMul', ['x', 'w']),
          makeWeights('b', [5, 1, 4]),
          makeNode('y', 'Add', ['m', 'b']),
        ],
        'Add MatMul',
      ],
    ],
  },
  'fuse-activation': {
    matching: [
      [makeInputs(9), makeGeluNodes(Math.SQRT2), 'Gelu'],
      [makeInputs(9), tanhGelu, 'Gelu'],
      [makeInputs(9), makeHardSwishNodes(6), 'HardSwish'],
      [makeInputs(9), makeHardSwishNodes(6), 'HardSigmoid Mul', { opset: 13 }],
      [makeInputs(9), [...makeRampNodes(6), ...makeNodesWithScalar('y', 'Div', 'r', 6)], 'HardSigmoid'],
      [
        makeInputs(9),
        [makeNode('r', 'Relu', ['x']), makeScalar('top', 1), makeNode('y', 'Clip', ['r', '', 'top'])],
        'Clip',
      ],
    ],
    nonMatching: [
      [makeInputs(9), makeGeluNodes(Math.SQRT2), 'Add Div Erf Mul Mul', { opset: 19 }],
      [makeInputs(9), makeGeluNodes(1.4), 'Add Div Erf Mul Mul'],
      [makeInputs(9), makeHardSwishNodes(4), 'Add Clip Div Mul'],
    ],
  },
  'fuse-normalisation': {
    matching: [
      [makeInputs('n', 4), makeLayerNormNodes(-1), 'LayerNormalization'],
      [makeInputs('n', 4), rmsNorm, 'RMSNormalization', { opset: 23 }],
    ],
    nonMatching: [
      [makeInputs(4, 4), makeLayerNormNodes(0), 'Add Add Div Mul Pow ReduceMean ReduceMean Sqrt Sub'],
      [makeInputs('n', 4), rmsNorm, 'Add Mul Mul Pow Reciprocal ReduceMean Sqrt'],
    ],
  },
};

for (const [rule, { matching, nonMatching }] of Object.entries(rules)) {
  for (const [i, entry] of [...matching, ...nonMatching].entries()) {
    const mustApply = i < matching.length;
    test(`${rule} ${mustApply ? 'applies' : 'does not apply'}, leaving ${entry[2]}`, async () => {
      const [inputs, nodes, operators, { sizes, runs, ...overrides } = {}] = entry;
      const { report } = await assertRewrite(
        server,
        'simplify',
        makeGraph(inputs, nodes, [nodes.at(-1).name], overrides),
        operators,
        { sizes, runs },
      );
      assert.equal(rule in report.stats.rules, mustApply);
    });
  }
}

test('every rule has cases', async () => {
  const { passes } = await server.requestJson('GET', '/v1/passes');
  const testedElsewhere = [
    'dce',
    'eliminate-identity',
    'cse',
    'infer-shapes',
    'optional',
    'quantise-chain',
    'quantise-constant',
    'residual-sum',
    'share-constants',
    'unroll',
  ];
  assert.deepEqual(
    passes[0].params[0].choices.filter((rule) => !testedElsewhere.includes(rule)).sort(),
    Object.keys(rules).sort(),
  );
});

const convNorm = makeGraph(
  makeInputs(1, 2, 5, 5),
  [...makeConvNodes('x'), ...makeBatchNormNodes('c', 4), makeNode('y', 'Relu', ['bn'])],
  ['y'],
);

test('`skip` disables a rule, and `keep` protects nodes selected by name or by SQL', async () => {
  for (const params of [
    { skip: ['fuse-affine'] },
    { keep: 'c' },
    { keep: { sql: "SELECT id FROM nodes WHERE op LIKE 'Batch%';" } },
  ])
    await assertRewrite(server, { name: 'simplify', params }, convNorm, 'BatchNormalization Conv Relu');
});

test('simplify creates one version, with each change attributed to its rule and new weights traced to the old', async () => {
  const { name } = await assertRewrite(server, 'simplify', convNorm, 'Conv Relu');
  assert.deepEqual(
    await server.querySql("SELECT version, change, rule FROM changes WHERE graph = ? AND name = 'bn'", name),
    [
      [1, 'added', null],
      [2, 'removed', 'fuse-affine'],
    ],
  );
  const origins = await server.querySql(
    'SELECT DISTINCT n.name FROM origins o JOIN nodes_at n ON n.graph = o.graph AND n.version = 1 AND n.id = o.from_node WHERE o.graph = ?',
    name,
  );
  assert.deepEqual(origins.flat().sort(), ['bias', 'bn', 'c', 'mean', 'scale', 'var', 'w']);
});

test('nodes connected by a control edge are unchanged', async () => {
  const nodes = [
    makeTransposeNode('a', 'x', 1, 0),
    makeNode('first', 'Exp', ['x']),
    { ...makeTransposeNode('y', 'a', 1, 0), after: ['first'] },
  ];
  await assertRewrite(server, 'simplify', makeGraph(makeInputs(2, 3), nodes, ['y']), 'Exp Transpose Transpose');
});
