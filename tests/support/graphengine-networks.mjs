// Generates residual networks as GraphEngine dumps them: Caffe's operators, with a descriptor on every port.
import { makeGeAttributes, makeGeModel } from './graphengine.mjs';
import { countElements, makeWeights } from './graphs.mjs';

export const makeIntList = (values) => ({ list: { i: values } });
const countTiles = (size, tile) => Math.ceil(size / tile);
const getChannelTile = (dtype) => (dtype === 'DT_INT8' ? 32 : 16);
const arrayTypes = { DT_FLOAT: Float32Array, DT_INT8: Int8Array, DT_INT32: Int32Array };
const reorderAxes = (nchw, format) => [...format].map((letter) => nchw['NCHW'.indexOf(letter)]);

// A tensor is `{ edge, sizes, dtype, layout, originFormat }`. `sizes` is NCHW, unless the layout is ND.
function getStoredShape({ sizes, dtype, layout }) {
  const [n, c, h, w] = sizes;
  const tile = getChannelTile(dtype);
  if (layout === 'NC1HWC0') return [n, countTiles(c, tile), h, w, tile];
  if (layout === 'NC1HWC0_C04') return [n, 1, h, w, 4];
  if (layout === 'FRACTAL_Z') return [countTiles(c, tile) * h * w, countTiles(n, 16), 16, tile];
  if (layout === 'FRACTAL_Z_C04') return [countTiles(4 * h * w, tile), countTiles(n, 16), 16, tile];
  if (layout === 'FRACTAL_NZ') return [countTiles(c, 16), countTiles(n, 16), 16, 16];
  return layout === 'ND' ? sizes : reorderAxes(sizes, layout);
}

function makeDescriptor(tensor) {
  const { sizes, dtype, layout, originFormat } = tensor;
  const originShape = originFormat === 'ND' ? sizes : reorderAxes(sizes, originFormat);
  const attr = makeGeAttributes({ origin_format: { s: originFormat }, origin_shape: makeIntList(originShape) });
  return { dtype, shape: { dim: getStoredShape(tensor) }, layout, attr };
}

// Stores `values`, which are in the order NCHW, in the layout of `tensor`.
function packValues(tensor, values) {
  const shape = getStoredShape(tensor);
  const packed = new arrayTypes[tensor.dtype](countElements(shape));
  const [, channels, height, width] = tensor.sizes;
  const flatten = (index) => index.reduce((offset, item, axis) => offset * shape[axis] + item, 0);
  const findOffset = (i) => {
    if (tensor.layout === 'ND') return i;
    const [w, h] = [i % width, Math.floor(i / width) % height];
    const [c, n] = [Math.floor(i / width / height) % channels, Math.floor(i / width / height / channels)];
    if (tensor.layout !== 'FRACTAL_Z') return flatten(reorderAxes([n, c, h, w], tensor.layout));
    return flatten([(Math.floor(c / shape[3]) * height + h) * width + w, n >> 4, n % 16, c % shape[3]]);
  };
  for (const [i, value] of values.entries()) packed[findOffset(i)] = value;
  return Buffer.from(packed.buffer);
}

export class NetworkBuilder {
  // `layout` is that of the convolutions. `weights` is 'values', 'types' or 'placeholders'.
  constructor({
    layout = 'NCHW',
    originFormat = layout === 'NHWC' ? 'NHWC' : 'NCHW',
    weights = 'values',
    ...rest
  } = {}) {
    Object.assign(this, { layout, originFormat, weights, dtype: 'DT_FLOAT', ops: [], ...rest });
  }

  // An input of undefined is an unconnected port. `output` overrides the fields of the first input.
  addOp(name, type, inputs, attrs = {}, output = {}, fields = {}) {
    const result = { ...inputs[0], ...output, edge: `${name}:0` };
    this.ops.push({
      name,
      type,
      input: inputs.map((input) => input?.edge ?? ''),
      attr: makeGeAttributes(attrs),
      input_desc: inputs.map((input) => (input ? makeDescriptor(input) : { layout: 'FORMAT_RESERVED' })),
      output_desc: ['NetOutput', 'End'].includes(type) ? [] : [makeDescriptor(result)],
      ...fields,
    });
    return result;
  }

  addInput(name, sizes, fields) {
    const { dtype, originFormat } = this;
    const tensor = { sizes, dtype, layout: originFormat, originFormat, ...fields };
    if (!this.isPartition) return this.addOp(name, 'Data', [], {}, tensor);
    return this.addOp(name, 'PlaceHolder', [], { parentOpType: { s: 'Data' } }, tensor);
  }

  addWeight(name, sizes, fields, [low, high] = [-0.3, 0.3]) {
    const tensor = { sizes, dtype: this.dtype, layout: 'ND', originFormat: 'ND', ...fields };
    if (this.weights === 'placeholders')
      return this.addOp(name, 'PlaceHolder', [], { parentOpType: { s: 'Const' } }, tensor);
    const scale = tensor.dtype === 'DT_INT8' ? 100 : 1;
    const data =
      this.weights === 'values'
        ? packValues(tensor, makeWeights(name, sizes, low * scale, high * scale).attrs.value.values)
        : undefined;
    return this.addOp(name, 'Const', [], { value: { t: { desc: makeDescriptor(tensor), data } } }, tensor);
  }

  addTransData(name, x, layout) {
    if (x.layout === layout) return x;
    return this.addOp(name, 'TransData', [x], { src_format: { s: x.layout }, dst_format: { s: layout } }, { layout });
  }

  // `pads` is top, bottom, left, right. "data_format" is always NCHW, as in dumps whose strides are NHWC.
  addConv(
    name,
    input,
    channels,
    { kernel = [1, 1], strides = [1, 1], dilations = [1, 1], pads = [0, 0, 0, 0], isDepthwise },
  ) {
    const offset = this.isQuantised ? -7 : 0;
    const x = this.isQuantised
      ? this.addOp(
          `${name}_quant`,
          'AscendQuant',
          [input],
          { scale: { f: 20 }, offset: { f: offset } },
          { dtype: 'DT_INT8' },
        )
      : input;
    const originFormat = this.originFormat === 'NHWC' ? 'HWCN' : 'NCHW';
    const layout = x.layout.startsWith('NC1HWC0') ? x.layout.replace('NC1HWC0', 'FRACTAL_Z') : originFormat;
    const filterSizes = [channels, isDepthwise ? 1 : x.sizes[1], ...kernel];
    let filter = this.addWeight(`${name}_w`, filterSizes, { dtype: x.dtype, layout, originFormat });
    if (this.isQuantised) filter = this.addOp(`${name}_fold`, 'ConvBnFilterHost', [filter]);
    const spatialSizes = [0, 1].map((i) => {
      const extent = (kernel[i] - 1) * dilations[i] + 1;
      return Math.floor((x.sizes[2 + i] + pads[2 * i] + pads[2 * i + 1] - extent) / strides[i]) + 1;
    });
    const expandPair = (pair) => makeIntList(reorderAxes([1, 1, ...pair], this.originFormat));
    const attrs = {
      strides: expandPair(strides),
      dilations: expandPair(dilations),
      pads: makeIntList(pads),
      groups: { i: isDepthwise ? channels : 1 },
      data_format: { s: 'NCHW' },
      offset_x: { i: offset },
    };
    const bias = this.isQuantised ? undefined : this.addWeight(`${name}_b`, [channels]);
    const y = this.addOp(name, isDepthwise ? 'DepthwiseConv2D' : 'Conv2D', [x, filter, bias, undefined], attrs, {
      sizes: [x.sizes[0], channels, ...spatialSizes],
      dtype: this.isQuantised ? 'DT_INT32' : x.dtype,
      layout: this.layout,
    });
    if (!this.isQuantised) return y;
    const scale = this.addWeight(`${name}_s`, [channels], {}, [0.0002, 0.0004]);
    const packedScale = this.addOp(`${name}_pack`, 'RequantHostCpuOp', [scale]);
    return this.addOp(
      `${name}_dequant`,
      'AscendDequant',
      [y, packedScale],
      { relu_flag: { b: false } },
      { dtype: this.dtype },
    );
  }

  addNormalization(name, x) {
    const parameters = ['mean', 'variance'].map((role) =>
      this.addWeight(`${name}_${role}`, [x.sizes[1]], {}, [0.5, 1]),
    );
    return this.addOp(name, 'BNInferenceD', [x, ...parameters]);
  }

  addRelu(name, x) {
    return this.addOp(name, 'LeakyRelu', [x], { negative_slope: { f: 0 } });
  }

  // "ceil_mode" 0 rounds up.
  addPooling(name, x, { mode = 0, window = 3, stride = 2, pad = 0, roundsUp = true, isGlobal = false }) {
    const computeSize = (size) => {
      const count = (roundsUp ? Math.ceil : Math.floor)((size + 2 * pad - window) / stride) + 1;
      return isGlobal ? 1 : count - ((count - 1) * stride >= size + pad);
    };
    const attrs = {
      mode: { i: mode },
      window: makeIntList([window, window]),
      stride: makeIntList([stride, stride]),
      pad: makeIntList([pad, pad, pad, pad]),
      global_pooling: { b: isGlobal },
      ceil_mode: { i: roundsUp ? 0 : 1 },
    };
    return this.addOp(name, 'Pooling', [x], attrs, {
      sizes: [...x.sizes.slice(0, 2), ...x.sizes.slice(2).map(computeSize)],
    });
  }

  addBottleneck(name, x, width, stride) {
    const addLayer = (suffix, input, channels, window) =>
      this.addNormalization(`${name}_bn${suffix}`, this.addConv(`${name}_conv${suffix}`, input, channels, window));
    const strides = [stride, stride];
    const shortcut = x.sizes[1] === 4 * width && stride === 1 ? x : addLayer('0', x, 4 * width, { strides });
    let y = this.addRelu(`${name}_relu1`, addLayer('1', x, width, { strides }));
    y = this.addRelu(`${name}_relu2`, addLayer('2', y, width, { kernel: [3, 3], pads: [1, 1, 1, 1] }));
    y = this.addOp(`${name}_sum`, 'Eltwise', [shortcut, addLayer('3', y, 4 * width, {})], {
      N: { i: 2 },
      mode: { i: 1 },
    });
    return this.addRelu(`${name}_relu`, y);
  }

  finishModel(...outputs) {
    if (!this.isPartition) this.addOp('output', 'NetOutput', outputs);
    else for (const [i, output] of outputs.entries()) this.addOp(`end${i}`, 'End', [output]);
    return makeGeModel(this.ops);
  }
}

// The defaults give ResNet-50. The outputs are the probabilities and the last feature map.
export function createResNet({
  batch = 1,
  size = 224,
  width = 64,
  blocks = [3, 4, 6, 3],
  classes = 1000,
  hasAipp,
  ...options
}) {
  const builder = new NetworkBuilder(options);
  const sizes = [batch, 3, size, size];
  let x = builder.addInput('image', sizes, hasAipp ? { dtype: 'DT_UINT8', layout: 'NHWC' } : {});
  x = hasAipp
    ? builder.addOp('aipp', 'Aipp', [x], {}, { dtype: builder.dtype, layout: 'NC1HWC0_C04' })
    : builder.addTransData('to_device', x, builder.layout);
  x = builder.addConv('conv1', x, width, { kernel: [7, 7], strides: [2, 2], pads: [3, 3, 3, 3] });
  x = builder.addPooling('pool1', builder.addRelu('relu1', builder.addNormalization('bn1', x)), {});
  for (const [stage, count] of blocks.entries())
    for (let i = 0; i < count; i++)
      x = builder.addBottleneck(`res${stage}_${i}`, x, width << stage, stage && !i ? 2 : 1);
  const pooled = builder.addPooling('pool5', x, { mode: 1, isGlobal: true });
  const layout = builder.layout === 'NC1HWC0' ? 'FRACTAL_Z' : 'NCHW';
  const weights = builder.addWeight(
    'fc_w',
    [classes, x.sizes[1], 1, 1],
    { layout, originFormat: 'NCHW' },
    [-0.02, 0.02],
  );
  const attrs = { num_output: { i: classes }, axis: { i: 1 } };
  const logits = builder.addOp('fc', 'FullyConnection', [pooled, weights], attrs, { sizes: [batch, classes, 1, 1] });
  // GraphEngine removes the Reshape, so only the edge's descriptor has the flat shape.
  const flat = {
    ...builder.addTransData('logits', logits, builder.originFormat),
    sizes: [batch, classes],
    layout: 'ND',
    originFormat: 'ND',
  };
  const probabilities = builder.addOp('prob', 'SoftmaxV2', [flat], { axes: makeIntList([1]) });
  return builder.finishModel(probabilities, builder.addTransData('features', x, builder.originFormat));
}
