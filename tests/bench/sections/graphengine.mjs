// Times importing a dump of 100 stages of 1 MB from the command line, against Python's protobuf text parser on 10
// stages.
import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { readdirSync, statSync } from 'node:fs';
import { join } from 'node:path';
import {
  dtypes,
  makeGeAttributes,
  makeGeModel,
  makeGeOp,
  makeTensorDesc,
  schema,
  writeDump,
} from '../../support/graphengine.mjs';
import { measureMilliseconds, measureMinimum, runWithServer, scratchDirectory } from '../harness.mjs';

const [stages, operators] = [100, 205];
const python = process.env.PASSBOOK_PEERS_PYTHON;
const parser = `
import json, sys, time
from google.protobuf import descriptor_pb2, message_factory, text_format
schema, dtypes = json.loads(sys.argv[1])
Field = descriptor_pb2.FieldDescriptorProto
file = descriptor_pb2.FileDescriptorProto(name="ge.proto")
enum = file.enum_type.add(name="DataType")
for name, number in dtypes.items():
    enum.value.add(name=name, number=number)
kinds = {"name": "string", "type": "string", "input": "string", "key": "string", "layout": "string", "s": "bytes", "b": "bool"}
for message, fields in schema.items():
    proto = file.message_type.add(name=message.title())
    for name, (number, *inner) in fields.items():
        field = proto.field.add(name=name, number=number, label=Field.LABEL_REPEATED)
        if inner or name == "dtype":
            field.type_name = inner[0].title() if inner else "DataType"
        else:
            field.type = Field.Type.Value("TYPE_" + kinds.get(name, "int64").upper())
Model = message_factory.GetMessages([file])["Model"]
start = time.perf_counter()
for path in sys.argv[2:]:
    text_format.Parse(open(path).read(), Model())
print(1000 * (time.perf_counter() - start))`;

const makeFillerAttributes = (count, i) =>
  Object.fromEntries(
    Array.from({ length: count }, (_, k) => [
      `_compiler_note_${k}`,
      [{ b: true }, { i: i * k }, { s: `engine_${i % 7}` }, { list: { i: [1, 8, k] } }][k % 4],
    ]),
  );

// Each stage changes one operator in `period`.
function makeStageModel(stage, period) {
  const port = [makeTensorDesc([1, 64, 56, 56], 'NCHW', { attr: makeGeAttributes(makeFillerAttributes(7, 1)) })];
  const makeStageOp = (_, i) => {
    const values = { ...makeFillerAttributes(28, i), revision: { i: Math.floor((stage + i) / period) } };
    return makeGeOp(`op_${i}`, 'Conv2D', i ? [`op_${i - 1}:0`] : [], values, { input_desc: port, output_desc: port });
  };
  return makeGeModel(Array.from({ length: operators }, makeStageOp));
}

async function measureDumpImport(period) {
  const dump = join(scratchDirectory, `dump-${period}`);
  for (let i = 0; i < stages; i++)
    writeDump(dump, { [`ge_proto_${i}_graph_0_Stage${i}.txt`]: makeStageModel(i, period) });
  const paths = readdirSync(dump).map((name) => join(dump, name));
  const measureSubmit = (server) =>
    measureMilliseconds(() => assert.equal(server.runCli('submit', dump, '--db', 'dump.db').status, 0));
  const row = {
    'changed per stage': `${100 / period}%`,
    MB: paths.reduce((sum, path) => sum + statSync(path).size, 0) / 1e6,
    'Passbook, 100 stages ms': await measureMinimum(3, () => runWithServer(measureSubmit)),
  };
  if (!python) return row;
  const peer = Number(execFileSync(python, ['-c', parser, JSON.stringify([schema, dtypes]), ...paths.slice(0, 10)]));
  return { ...row, 'Python, 10 stages ms': peer, ratio: row['Passbook, 100 stages ms'] / peer };
}

export default async () => [await measureDumpImport(10), await measureDumpImport(1)];
