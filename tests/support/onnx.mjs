// Reads and writes ONNX files without Passbook.
import { existsSync, readdirSync } from 'node:fs';
import { join } from 'node:path';
import proto from 'onnx-proto';

export const { ModelProto, TensorProto } = proto.onnx;
export const encodeModel = (model) => Buffer.from(ModelProto.encode(ModelProto.fromObject(model)).finish());
export const decodeModel = (bytes) => ModelProto.toObject(ModelProto.decode(bytes), { longs: String, arrays: true });
export const makeValueInfo = (name, elemType, sizes) => ({
  name,
  type: { tensorType: { elemType, shape: { dim: sizes.map((dimValue) => ({ dimValue })) } } },
});
export const makeOnnxModel = (graph, overrides) =>
  encodeModel({ irVersion: 8, opsetImport: [{ version: 17 }], graph: { name: 'g', ...graph }, ...overrides });

// Lists the directories of Debian's libonnx-testdata, or of $ONNX_TEST_DATA, that contain a model.
export function listTestCases() {
  const data = process.env.ONNX_TEST_DATA ?? '/usr/share/libonnx-testdata/data';
  return readdirSync(data)
    .filter((group) => !group.includes('.'))
    .flatMap((group) => readdirSync(join(data, group)).map((name) => ({ name, directory: join(data, group, name) })))
    .filter(({ directory }) => existsSync(join(directory, 'model.onnx')));
}

const byteWidths = { 2: 1, 3: 1, 4: 2, 5: 2, 6: 4, 7: 8, 9: 1, 10: 2, 12: 4, 13: 8, 16: 2 };

// Returns the payload of `tensor` in the encoding of raw_data.
export function getTensorPayload(tensor) {
  if (tensor.rawData?.length) return Buffer.from(tensor.rawData);
  if (tensor.floatData.length) return Buffer.from(Float32Array.from(tensor.floatData).buffer);
  if (tensor.doubleData.length) return Buffer.from(Float64Array.from(tensor.doubleData).buffer);
  const integers = [...tensor.int32Data, ...tensor.int64Data, ...tensor.uint64Data];
  const encodeInteger = (value) => Buffer.from(BigInt64Array.of(BigInt(value)).buffer, 0, byteWidths[tensor.dataType]);
  return Buffer.concat(integers.map(encodeInteger));
}

// Returns a canonical form of a decoded message, independent of the payload field, of default values, and of the order
// of named lists.
export function normalizeMessage(message, key) {
  if (Array.isArray(message)) {
    const unordered = ['attribute', 'initializer', 'valueInfo'].includes(key);
    return (unordered ? [...message].sort((a, b) => (a.name < b.name ? -1 : 1)) : message).map((item) =>
      normalizeMessage(item),
    );
  }
  if (message instanceof Uint8Array) return Buffer.from(message).toString('hex');
  if (typeof message !== 'object') return message;
  const { rawData, floatData, doubleData, int32Data, int64Data, uint64Data, dataLocation, ...fields } = message;
  if (floatData) fields.payload = getTensorPayload(message);
  const isDefault = ([name, value]) => name !== 'dimValue' && (['', '0', 0].includes(value) || value.length === 0);
  return Object.fromEntries(
    Object.entries(fields)
      .filter((field) => !isDefault(field))
      .map(([name, value]) => [name, normalizeMessage(value, name)]),
  );
}

function encodeVarint(value) {
  const bytes = [];
  for (let rest = value; bytes.length === 0 || rest > 0; rest = Math.floor(rest / 128))
    bytes.push((rest % 128) + (rest >= 128 ? 128 : 0));
  return Buffer.from(bytes);
}

// Encodes one protobuf field: an integer, or the concatenation of `contents`. For fields that onnx-proto lacks.
export function encodeField(number, ...contents) {
  if (typeof contents[0] === 'number') return Buffer.concat([encodeVarint(number * 8), encodeVarint(contents[0])]);
  const body = Buffer.concat(contents.map((part) => Buffer.from(part)));
  return Buffer.concat([encodeVarint(number * 8 + 2), encodeVarint(body.length), body]);
}
