// The colour of a node under each colouring.
import type { Change, Colour, Colouring } from '../drawing/scene';
import { getNodeName, type Node } from './model';

const OPERATOR_FAMILIES: [label: string, hue: number, operators: RegExp][] = [
  ['layer', 262, /Conv|Gemm|MatMul|Einsum|Attention|LSTM|GRU|RNN|^Launch/],
  ['activation', 25, /[a-z]elu$|Relu|^Elu|Sigmoid|^Tanh|Softmax|Softplus|Swish|Mish|^Clip|^Erf/],
  ['normalisation', 150, /Norm|^LRN/],
  ['pool, reduce', 195, /Pool|^Reduce|^Arg|TopK|Resize/],
  ['communication', 345, /^All[A-Z]|Halo|Send|Wait/],
  ['control, call', 305, /^(If|Loop|Scan|While|Case|Kernel|FusedGraph)$|Call$/],
  ['movement', 85, /[sS]hape|queeze|Transpose|Flatten|Concat|Split|Slice|Gather|Scatter|Expand|Tile|Pad|^Load|^Store/],
];
const CHANGE_HUES: Record<Change, number> = { added: 150, removed: 25, changed: 80, retyped: 250 };

// Hues advance by the golden angle, so consecutive indexes have distinct hues for any count.
const createIndexedColour = (label: string, index: number): Colour => ({
  label,
  hue: Math.round(262 + 137.5 * index) % 360,
});

const operatorColours = new Map<string, Colour | undefined>();
function getOperatorColour({ op }: Node): Colour | undefined {
  if (!operatorColours.has(op)) {
    const family = OPERATOR_FAMILIES.find(([, , operators]) => operators.test(op));
    operatorColours.set(op, family && { label: family[0], hue: family[1] });
  }
  return operatorColours.get(op);
}

const partitionColours = new Map<Node, Colour>();
function getPartitionColour(node: Node): Colour | undefined {
  if (!node.marks?.partition) return node.scope.owner && getPartitionColour(node.scope.owner);
  if (!partitionColours.has(node))
    partitionColours.set(node, createIndexedColour(getNodeName(node), partitionColours.size));
  return partitionColours.get(node);
}

function getStreamColour(node: Node): Colour | undefined {
  const stream = node.marks?.stream ?? node.attrs?.stream_id; // stream_id is GraphEngine's attribute
  return typeof stream === 'number' && stream >= 0
    ? createIndexedColour(`stream ${stream}`, stream)
    : node.scope.owner && getStreamColour(node.scope.owner);
}

function getSplitColour({ outputs }: Node): Colour | undefined {
  const { split_axis: axis, partial } = outputs[0]?.attrs ?? {};
  if (typeof axis === 'number') return createIndexedColour(`axis ${axis}`, axis);
  return partial ? { label: `partial ${partial}`, hue: 85 } : undefined;
}

export const COLOUR_FUNCTIONS: Record<Colouring, (node: Node) => Colour | undefined> = {
  operator: getOperatorColour,
  partition: getPartitionColour,
  stream: getStreamColour,
  'split axis': getSplitColour,
  change: ({ change }) => change && { label: change, hue: CHANGE_HUES[change] },
};

export function countColours(nodes: Iterable<Node>, colouring: Colouring): (Colour & { count: number })[] {
  const counts = new Map<string, Colour & { count: number }>();
  for (const node of nodes) {
    const colour = COLOUR_FUNCTIONS[colouring](node);
    if (!colour) continue;
    const entry = counts.get(colour.label) ?? { ...colour, count: 0 };
    entry.count++;
    counts.set(colour.label, entry);
  }
  return [...counts.values()].sort((a, b) => a.label.localeCompare(b.label, 'en', { numeric: true }));
}
