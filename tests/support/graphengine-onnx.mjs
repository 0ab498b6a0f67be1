// Translates the `ge` nodes of a JSON graph to ONNX operators, so that ONNX Runtime can run it. Every port is reshaped to
// its descriptor, so a descriptor that disagrees with its tensor fails the run.
import { makeInt64Vector, makeNode, makeScalar } from './graphs.mjs';

const onnxDtypes = { float32: 1, int8: 3, int32: 6 };
const findPermutation = (from, to) => [...to].map((letter) => from.indexOf(letter));
const getOriginSize = ({ attrs }, letter) => attrs.origin_shape[attrs.origin_format.indexOf(letter)];

class Translator {
  nodes = [];

  // An array among `inputs` is an int64 vector, and a number is a float scalar.
  emit(op, inputs, attrs) {
    const names = inputs.map((input) => {
      if (typeof input === 'string') return input;
      this.nodes.push((Array.isArray(input) ? makeInt64Vector : makeScalar)(`t${this.nodes.length}`, input));
      return this.nodes.at(-1).name;
    });
    this.nodes.push(makeNode(`t${this.nodes.length}`, op, names, attrs));
    return this.nodes.at(-1).name;
  }

  reshapeToPort(value, port) {
    return this.emit('Reshape', [value, port.shape.map((size) => (typeof size === 'number' ? size : -1))]);
  }

  transpose(value, from, to) {
    return this.emit('Transpose', [value], { perm: findPermutation(from, to) });
  }

  // Returns the tensor of `port` as float32, in the order NCHW unless it is ND or FRACTAL_NZ.
  unpack(port) {
    const stored = this.emit('Cast', [this.reshapeToPort(port.name, port)], { to: 1 });
    const { layout } = port.attrs;
    if (layout === 'ND') return stored;
    if (layout === 'FRACTAL_NZ') {
      const rows = this.emit('Reshape', [this.transpose(stored, 'NMmn', 'MmNn'), [-1, 16 * port.shape[0]]]);
      return this.emit('Slice', [rows, [0], [port.attrs.origin_shape[1]], [1]]);
    }
    if (layout.length === 4) return this.transpose(stored, layout, 'NCHW');
    const [n, c, h, w] = [...'NCHW'].map((letter) => getOriginSize(port, letter));
    const tiles =
      layout === 'FRACTAL_Z'
        ? this.transpose(
            this.emit('Reshape', [stored, [-1, h, w, 16 * port.shape[1], port.shape[3]]]),
            'CHWNc',
            'NHWCc',
          )
        : this.transpose(stored, 'NCHWc', 'NHWCc');
    const padded = this.emit('Reshape', [tiles, [0, 0, 0, -1]]);
    const image = this.emit('Slice', [padded, [0, 0], [layout === 'FRACTAL_Z' ? n : 1 << 30, c], [0, 3]]);
    return this.transpose(image, 'NHWC', 'NCHW');
  }

  pack(value, port) {
    const { layout } = port.attrs;
    if (layout === 'ND') return value;
    if (layout === 'FRACTAL_NZ') {
      const padded = this.emit('Pad', [value, [0, 0, 0, 16 * port.shape[0] - port.attrs.origin_shape[1]]]);
      return this.transpose(this.emit('Reshape', [padded, [-1, 16, port.shape[0], 16]]), 'MmNn', 'NMmn');
    }
    if (layout.length === 4) return this.transpose(value, 'NCHW', layout);
    const [, tileCount, , , tile] = port.shape;
    const padding = tileCount * tile - getOriginSize(port, 'C');
    const padded = this.emit('Pad', [this.transpose(value, 'NCHW', 'NHWC'), [0, 0, 0, 0, 0, 0, 0, padding]]);
    return this.transpose(this.emit('Reshape', [padded, [0, 0, 0, tileCount, tile]]), 'NHWCc', 'NCHWc');
  }

  // Returns the result of `node` for its unpacked operands.
  compute({ op, attrs = {}, inputs }, operands) {
    const [x, y, z] = operands;
    const alignChannels = (vector) => this.emit('Reshape', [vector, [-1, 1, 1]]);
    const reorderPads = ([top, bottom, left, right]) => [top, left, bottom, right];
    const selectSpatial = (list) => findPermutation(inputs[0].attrs.origin_format, 'HW').map((axis) => list[axis]);
    switch (op) {
      case 'TransData':
        return x;
      case 'Conv2D':
      case 'DepthwiseConv2D':
        return this.emit('Conv', [this.emit('Sub', [x, attrs.offset_x]), ...operands.slice(1)], {
          strides: selectSpatial(attrs.strides),
          dilations: selectSpatial(attrs.dilations),
          pads: reorderPads(attrs.pads),
          group: attrs.groups,
        });
      case 'Pooling':
        if (attrs.global_pooling) return this.emit(attrs.mode ? 'GlobalAveragePool' : 'GlobalMaxPool', [x]);
        return this.emit(attrs.mode ? 'AveragePool' : 'MaxPool', [x], {
          kernel_shape: attrs.window,
          strides: attrs.stride,
          pads: reorderPads(attrs.pad),
          ceil_mode: 1 - attrs.ceil_mode,
        });
      case 'FullyConnection':
        return this.emit('Conv', [x, y]);
      case 'BNInferenceD':
        return this.emit('Mul', [this.emit('Sub', [x, alignChannels(y)]), alignChannels(z)]);
      case 'AscendQuant': {
        const scaled = this.emit('Add', [this.emit('Mul', [x, attrs.scale]), attrs.offset]);
        return this.emit('Clip', [this.emit('Round', [scaled]), -128, 127]);
      }
      case 'AscendDequant':
        return this.emit('Mul', [x, alignChannels(y)]);
      case 'LeakyRelu':
        return this.emit('Max', [x, this.emit('Mul', [x, attrs.negative_slope])]);
      case 'Eltwise':
        return this.emit(
          ['Mul', 'Sum', 'Max'][attrs.mode],
          operands.map((operand, i) => this.emit('Mul', [operand, attrs.coeff?.[i] ?? 1])),
        );
      case 'SoftmaxV2':
        return this.emit('Softmax', [x], { axis: attrs.axes[0] });
      case 'ConcatD':
        return this.emit('Concat', operands, { axis: attrs.concat_dim });
      case 'ReduceMeanD':
        return this.emit('ReduceMean', [x, attrs.axes], { keepdims: 0 });
      case 'TransposeD':
        return this.emit('Transpose', [x], { perm: attrs.perm });
      default:
        return this.emit({ MatMulV2: 'MatMul', RealDiv: 'Div' }[op] ?? op, operands);
    }
  }

  translateNode(node) {
    const { op, name, inputs, outputs: [output] = [] } = node;
    if (op === 'Const')
      return this.nodes.push(makeNode(name, op, [], { value: node.attrs.value }, { outputs: [output.name] }));
    const result = /Host/.test(op)
      ? inputs[0].name
      : this.pack(
          this.compute(
            node,
            inputs.filter(Boolean).map((port) => this.unpack(port)),
          ),
          output,
        );
    const attrs = { to: onnxDtypes[output.dtype] };
    this.nodes.push(makeNode(name, 'Cast', [this.reshapeToPort(result, output)], attrs, { outputs: [output.name] }));
  }
}

// `graph` is a JSON export.
export function translateToOnnx(graph) {
  const translator = new Translator();
  const outputs = [...graph.outputs];
  const inputs = [...graph.inputs];
  for (const node of graph.nodes) {
    if (node.domain !== 'ge') translator.nodes.push(node);
    else if (node.op === 'PlaceHolder') inputs.push(node.outputs[0]);
    else if (node.op === 'End') outputs.push(node.inputs[0]);
    else translator.translateNode(node);
  }
  return { opsets: graph.opsets, inputs, nodes: translator.nodes, outputs };
}
