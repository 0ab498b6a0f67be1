import assert from 'node:assert/strict';
import { mkdtempSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import {
  createTarArchive,
  encodeBinary,
  encodeOm,
  encodeText,
  makeGeAttributes,
  makeGeModel,
  makeGeOp,
  makeTensorDesc,
  writeDump,
} from '../support/graphengine.mjs';
import { Random } from '../support/graphs.mjs';
import { listSeeds } from '../support/random-graph.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const createDumpDirectory = (files) => writeDump(mkdtempSync(join(server.directory, 'dump')), files);
const submitDump = (name, files) =>
  server.requestJson('PUT', `/v1/graphs/${name}`, createTarArchive(createDumpDirectory(files)));
const queryRows = async (query, name) => (await server.querySql(query, name)).map((row) => row.join(' '));
const queryAttributes = async (name, node) =>
  JSON.parse(await server.querySql('SELECT attrs FROM nodes WHERE graph = ? AND name = ?', name, node));
const assertImportError = (status, detail, body) => server.assertError(status, detail, 'PUT', '/v1/graphs/bad', body);

const makeBranch = (name, type) => ({
  name,
  op: [
    makeGeOp('in', 'Data', [''], { _parent_node_index: { i: 1 } }),
    makeGeOp('work', type, ['in:0']),
    makeGeOp('out', 'NetOutput', ['work:0']),
  ],
});
// Not in topological order.
const makeFullFeatureModel = () =>
  makeGeModel(
    [
      makeGeOp('out', 'NetOutput', ['if:0', 'send:-1']),
      makeGeOp('x', 'Data', [''], {}, { output_desc: [makeTensorDesc([-1, 8])] }),
      makeGeOp('w', 'Const', [], { value: { t: { desc: makeTensorDesc([4, 4], 'FRACTAL_Z') } } }),
      makeGeOp(
        'scope:conv "é"',
        'Conv2D',
        ['x:0', '', 'w:0'],
        {
          pads: { list: { i: [0, -1] } },
          alpha: { f: 0.25 },
          flag: { b: true },
          none: null,
          ranges: { list_list_int: { list_list_i: [{ list_i: [1, 9] }, null] } },
          rule: { func: { name: 'f', attr: makeGeAttributes({ depth: { i: 2 } }) } },
          stream_id: { s: 'a key' },
        },
        { id: 3, stream_id: 1, output_i: [512], output_desc: [makeTensorDesc([-2], 'NC1HWC0')] },
      ),
      makeGeOp('send', 'Send', ['scope:conv "é":-1'], {}, { output_desc: [] }),
      makeGeOp('if', 'If', ['x:0', 'scope:conv "é":0'], {}, { subgraph_name: ['yes', 'no', 'absent'] }),
    ],
    makeBranch('no', 'Neg'),
    makeBranch('yes', 'Abs'),
    makeBranch('stray', 'Exp'),
  );

test('every encoding gives the same graph, which round-trips through JSON', async () => {
  const name = await server.submitGraph(encodeText(makeFullFeatureModel()));
  const forms = [
    `\ufeff# saved on Windows\n${encodeText(makeFullFeatureModel())}`.replaceAll('\n', '\r\n'),
    JSON.stringify(makeFullFeatureModel(), null, 2).replaceAll('é', '\\u00e9').replace('512', '512.0'),
    encodeBinary(makeFullFeatureModel()),
    encodeOm(makeFullFeatureModel()),
    encodeOm(makeFullFeatureModel(), { width: 8 }),
    createTarArchive(createDumpDirectory({ 'model.om': encodeOm(makeFullFeatureModel()) })),
    await server.exportGraph(name, 'json'),
  ];
  for (const [i, form] of forms.entries())
    assert.equal((await server.requestJson('PUT', `/v1/graphs/${name}`, form)).changed, false, `encoding ${i}`);
  assert.deepEqual(await queryAttributes(name, 'scope:conv "é"'), {
    alpha: 0.25,
    'attr.stream_id': 'a key',
    flag: 1,
    none: [],
    output_i: [512],
    pads: [0, -1],
    'ranges.0': [1, 9],
    'ranges.1': [],
    'rule.depth': 2,
    'rule.name': 'f',
    stream_id: 1,
  });
  const tensors = 'SELECT name, shape, layout FROM tensors WHERE graph = ? ORDER BY node LIMIT 3';
  assert.deepEqual(await queryRows(tensors, name), [
    'x:0 [null,8] NCHW',
    'w:0 [1,8] NCHW',
    'scope:conv "é":0  NC1HWC0',
  ]);
  assert.deepEqual(await queryRows('SELECT kind, count(*) FROM edges WHERE graph = ? GROUP BY kind', name), [
    'control 2',
    'data 11',
  ]);
  const bodyQuery = `SELECT n.domain, n.op, s.owner IS NOT NULL FROM nodes n JOIN scopes s ON s.graph = n.graph AND s.id = n.scope
                WHERE n.graph = ? AND n.name = 'work' ORDER BY s.id`;
  assert.deepEqual(await queryRows(bodyQuery, name), ['ge Abs 1', 'ge Neg 1', 'ge Exp 0']);
});

test('weights come from the text or from the .om file, and a diff measures them', async () => {
  const makeWeightBytes = (last) =>
    Buffer.from(Float32Array.from({ length: 16 }, (_, i) => (i === 15 ? last : i)).buffer);
  const makeModel = (data, location) =>
    makeGeModel(
      ['w', 'tied'].map((name) =>
        makeGeOp(name, 'Const', [], { value: { t: { desc: makeTensorDesc([16], 'ND', location), data } } }),
      ),
    );
  const location = { weight_size: 64, data_offset: 8 };
  const name = await server.submitGraph(encodeText(makeModel(makeWeightBytes(1), location)));
  const makeOmFile = (last, options) =>
    encodeOm(makeModel(undefined, location), {
      weights: Buffer.concat([Buffer.alloc(8), makeWeightBytes(last)]),
      ...options,
    });
  for (const options of [{}, { width: 8, types: [2, 1, 0] }])
    assert.equal((await server.requestJson('PUT', `/v1/graphs/${name}`, makeOmFile(1, options))).changed, false);
  await server.submitGraph(makeOmFile(1.5), name);
  assert.match(
    String(await server.requestBytes('GET', `/v1/graphs/${name}/diff?format=text`)),
    /weights: 2 changed, by at most 0.5/,
  );
});

test('unknown fields and dtypes, non-printable bytes, and graphs in attributes are kept', async () => {
  const odd = Buffer.from([0xff, 0, 0x41]);
  const model = makeGeModel([
    makeGeOp(
      odd,
      'New',
      [],
      { blob: { s: odd }, fused: { g: { name: 'g', op: [makeGeOp('inner', 'Abs')] } } },
      { novelty: 7 },
    ),
    makeGeOp('handle', 'Var', [], {}, { output_desc: [makeTensorDesc([], 'ND', { dtype: 'DT_RESOURCE' })] }),
  ]);
  const name = await server.submitGraph(encodeText(model).replace('novelty: 7', 'novelty { deep: [1, "}"] }'));
  const attributes = await queryAttributes(name, '\\377\\000A');
  assert.deepEqual(
    [attributes.blob.value, attributes.unknown_fields, attributes['fused.op.0.type']],
    [{ base64: '/wBB' }, ['novelty { deep: [1, "}"] }'], 'Abs'],
  );
  assert.deepEqual(
    await queryRows("SELECT info ->> '$.attrs.dtype' FROM tensors WHERE graph = ? AND name = 'handle:0'", name),
    ['DT_RESOURCE'],
  );
  model.graph[0].op.pop();
  assert.equal(
    (await queryAttributes(await server.submitGraph(encodeBinary(model)), '\\377\\000A')).unknown_fields.value.length,
    1,
  );
  await server.stopProcess();
  await server.startProcess();
  assert.equal(
    (await server.requestJson('PUT', `/v1/graphs/${name}`, await server.exportGraph(name, 'json'))).changed,
    false,
  );
});

test('early and minimal stages import: no NetOutput, no descriptors, a loop', async () => {
  const noDescriptors = { input_desc: [], output_desc: [] };
  const model = makeGeModel([
    makeGeOp('x', 'Data', [], {}, noDescriptors),
    makeGeOp('merge', 'Merge', ['x:0', 'next:0'], {}, noDescriptors),
    makeGeOp('switch', 'Switch', ['merge:0'], {}, noDescriptors),
    makeGeOp('next', 'NextIteration', ['switch:1'], {}, noDescriptors),
  ]);
  model.graph[0].output = ['switch:0'];
  const text = String(await server.exportGraph(await server.submitGraph(encodeText(model)), 'text'));
  assert.match(text, /ge.Merge\(x:0, _\) marks{back_edge.1="next:0"}/);
  assert.match(text, /switch:0, switch:1 = .*NetOutput\(switch:0\)/s);
});

const makeStageModel = (layout, ...middle) =>
  makeGeModel([
    makeGeOp('x', 'Data', ['']),
    makeGeOp('conv', 'Conv2D', ['x:0'], {}, { output_desc: [makeTensorDesc([1, 8], layout)] }),
    ...middle,
    makeGeOp('out', 'NetOutput', [`${middle.at(-1).name}:0`]),
  ]);
const makeFusedOp = (name, type, input, ...s) =>
  makeGeOp(name, type, [input], { _datadump_original_op_names: { list: { s } } });
const [scale, bias, relu] = [
  makeGeOp('scale', 'Mul', ['conv:0']),
  makeGeOp('bias', 'Add', ['scale:0']),
  makeGeOp('relu', 'Relu', ['bias:0']),
];
const affine = makeFusedOp('affine', 'Scale', 'conv:0', 'scale', 'bias');
const stages = {
  'ge_proto_9_graph_0_PreRunBegin.txt': makeStageModel('NCHW', scale, bias, relu),
  'ge_proto_00010_graph_0_Nothing.txt': makeStageModel('NCHW', scale, bias, relu),
  'ge_proto_00011_graph_0_Fuse.txt': makeStageModel('NCHW', affine, makeGeOp('relu', 'Relu', ['affine:0'])),
  'ge_proto_00013_graph_0_partition_1.txt': makeGeModel([makeGeOp('p', 'PlaceHolder'), makeGeOp('e', 'End', ['p:0'])]),
  'ge_proto_00000014_graph_0_Format.txt': makeStageModel('NC1HWC0', affine, makeGeOp('relu', 'Relu', ['affine:0'])),
  'ge_proto_00015_graph_0_Build.txt': makeStageModel(
    'NC1HWC0',
    makeFusedOp('all', 'Fusion', 'conv:0', 'scale', 'bias', 'relu'),
  ),
  'ge_onnx_00011_graph_0_Fuse.pbtxt': 'skipped',
};

test('a dump becomes one version per stage, in which nodes keep their ids and their origins', async () => {
  const response = await submitDump('dump', stages);
  assert.deepEqual([response.graph, response.version, response.graphs.length], ['dump', 6, 1]);
  assert.deepEqual(await queryRows('SELECT pass FROM history WHERE graph = ? ORDER BY version', 'dump'), [
    'PreRunBegin',
    'Nothing',
    'Fuse',
    'partition_1',
    'Format',
    'Build',
  ]);
  assert.deepEqual(
    await queryRows("SELECT count(DISTINCT id) FROM nodes_at WHERE graph = ? AND name = 'conv'", 'dump'),
    ['1'],
  );
  assert.deepEqual(
    await queryRows('SELECT name, pass, old_layout, layout FROM tensor_changes WHERE graph = ?', 'dump'),
    ['conv Format NCHW NC1HWC0'],
  );
  const { sources } = await server.requestJson('GET', '/v1/graphs/dump/blame?node=all');
  assert.deepEqual(
    sources.map(({ name, version }) => `${name} ${version}`),
    ['scale 1', 'bias 1', 'relu 1'],
  );
  for (const [i, model] of Object.values(stages).slice(0, 6).entries())
    assert.deepEqual(
      await server.exportGraph('dump', 'json', i + 1),
      await server.exportGraph(await server.submitGraph(encodeText(model)), 'json'),
    );
  assert.equal((await submitDump('dump', stages)).version, 12);
});

test('each graph of a dump has a history, from the command line as over HTTP', async () => {
  const model = makeStageModel('NCHW', scale);
  const directory = createDumpDirectory({
    'pid_1/ge_proto_00001_graph_10_A.txt': model,
    'pid_1/ge_proto_00002_graph_2_A.txt': model,
    'pid_1/ge_proto_00003_graph_10_B.txt': model,
    'pid_1/ge_proto_00004_aclop_graph_2_A.txt': model,
    'pid_2/ge_proto_00001_A.txt': model,
  });
  for (const where of [
    ['--name', 'local', '--db', server.db],
    ['--name', 'remote', '--url', server.url],
  ])
    assert.equal(
      server.runCli('submit', directory, ...where).stdout.replaceAll(where[1], 'N'),
      `N.pid_1.aclop_graph_2: version 1, 4 nodes
N.pid_1.graph_2: version 1, 4 nodes
N.pid_1.graph_10: version 2, 4 nodes
N.pid_2.graph: version 1, 4 nodes
`,
    );
  assert.equal(server.runCli('check', '--db', server.db).status, 0);
});

test('the error for a corrupted dump names the file and line, and nothing is stored', async () => {
  const validText = encodeText(makeStageModel('NCHW', scale));
  const findLineNumber = (text) => validText.slice(0, validText.indexOf(text)).split('\n').length;
  const cases = [
    [validText.slice(0, validText.indexOf('ul"')), findLineNumber('"Mul"'), 'the file ends too early'],
    [validText.slice(0, -2), validText.split('\n').length - 2, 'the file ends too early'],
    [validText.replace('"conv:0"', '"gone:0"'), findLineNumber('"conv:0"'), 'edge "gone:0" names no operator'],
    [validText.replace('"conv:0"', '"conv:1"'), findLineNumber('"conv:0"'), 'edge "conv:1" names an output that'],
    [validText.replace('"conv:0"', '"conv"'), findLineNumber('"conv:0"'), 'edge "conv" does not have the form'],
    [validText.replace('"scale"', '"conv"'), findLineNumber('"conv:0"'), 'edge "conv:0" names several'],
    [validText.replace('"x:0"', '"scale:0"'), findLineNumber('graph {'), 'the graph has a cycle'],
    [validText.replace('dim: 8', 'dim: 8x'), findLineNumber('dim: 8'), 'the value of "dim" is not an integer'],
    [validText.replace('"Mul"', '"\\q"'), findLineNumber('"Mul"'), 'a string has an invalid escape'],
    [validText.replace('type: "Mul"', 'name: "Mul"'), findLineNumber('"Mul"'), 'field "name" is given twice'],
    [validText.replace('type: "Mul"', '\0\0'), findLineNumber('"Mul"'), 'expected a field'],
    ['', 1, 'the file ends without a graph'],
  ];
  for (const [text, line, problem] of cases) {
    const files = { 'ge_proto_00001_graph_0_A.txt': validText, 'ge_proto_00002_graph_1_B.txt': text };
    await assertImportError(
      400,
      RegExp(`^ge_proto_00002_graph_1_B.txt: line ${line}: ${problem}`),
      createTarArchive(createDumpDirectory(files)),
    );
  }
  await assertImportError(
    400,
    /ge_proto_final.txt: a stage's name/,
    createTarArchive(createDumpDirectory({ 'ge_proto_final.txt': validText })),
  );
  await assertImportError(413, /nested deeper/, `graph {${' x {'.repeat(5000)}`);
  await assertImportError(400, /\.om file is truncated/, encodeOm(makeFullFeatureModel()).subarray(0, -1));
  await assertImportError(400, /has no partition table/, 'IMOD');
});

test('corrupting any encoding causes at most a client error', async () => {
  const forms = [
    encodeText(makeFullFeatureModel()),
    JSON.stringify(makeFullFeatureModel()),
    encodeBinary(makeFullFeatureModel()),
    encodeOm(makeFullFeatureModel()),
  ];
  for (const seed of listSeeds(120)) {
    const random = new Random(seed);
    const bytes = Buffer.from(forms[seed % forms.length]);
    for (let i = random.nextInteger(1, 3); i--;)
      bytes[random.nextInteger(0, bytes.length - 1)] = random.nextInteger(0, 255);
    const { status } = await server.sendRequest('PUT', '/v1/graphs/damaged', bytes);
    assert.ok(status < 500, `seed ${seed}`);
  }
});

test('partition includes constants, and computes their size from their shapes', async () => {
  const makeLayer = (name, input) => [makeGeOp(`${name}_w`, 'Const'), makeGeOp(name, 'Conv2D', [input, `${name}_w:0`])];
  const ops = [
    makeGeOp('x', 'Data'),
    ...makeLayer('a', 'x:0'),
    ...makeLayer('b', 'a:0'),
    makeGeOp('t', 'TransData', ['b:0']),
    ...makeLayer('c', 't:0'),
  ];
  const model = encodeText(makeGeModel([...ops, makeGeOp('out', 'NetOutput', ['c:0'])]));
  const listPartitionGroups = async (params) => {
    const name = await server.submitGraph(model);
    await server.runPasses(name, { name: 'partition', params });
    return queryRows(
      "SELECT group_concat(name, ' ') FROM nodes WHERE graph = ? AND domain = 'ge' GROUP BY scope",
      name,
    );
  };
  assert.deepEqual(await listPartitionGroups({ supported: ['Conv2D'] }), ['t', 'a_w a b_w b', 'c_w c']);
  assert.deepEqual(await listPartitionGroups({ unsupported: ['TransData'], limits: { weight_bytes: 40 } }), [
    't',
    'a_w a',
    'b_w b',
    'c_w c',
  ]);
});
