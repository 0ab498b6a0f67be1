// The text and size of node and edge labels.

import { type Colouring, type NodeLabel, SIZES } from '../drawing/scene';
import { formatCountWithNoun, formatJson, formatNumber, truncateEnd, truncateStart } from '../format';
import type { Fields } from '../responses';
import { COLOUR_FUNCTIONS, countColours } from './colours';
import { type Edge, getEdgeTensor, getNodeName, type Node } from './model';
import { collectNodes, type Item } from './tree';

const MAX_CONSTANT_ROWS = 5;
// Must match styles/drawing.css.
const FONTS = { title: '600 13px system-ui, sans-serif', small: '10px system-ui, sans-serif' };
const canvasContext = new OffscreenCanvas(1, 1).getContext('2d') as OffscreenCanvasRenderingContext2D;

export function measureTextWidth(text: string, font: keyof typeof FONTS = 'small'): number {
  canvasContext.font = FONTS[font];
  return Math.ceil(canvasContext.measureText(text).width);
}

// Formats a type as 1×3×224×224 or int64[2]. The dtype float32 is omitted.
function formatShape(type = ''): string {
  let depth = 0;
  const withTimesSigns = type.replace(/[(),]/g, (character) => {
    depth += Number(character === '(') - Number(character === ')');
    return character === ',' && !depth ? (/[-+*/]/.test(type) ? ' × ' : '×') : character;
  });
  return withTimesSigns
    .replace(/^float32\[(.*×.*)\]$/, '$1')
    .replace(/^float32\[\]$/, 'scalar')
    .replace(/^float32\[/, '[');
}

export function formatEdgeLabel(edges: Edge[]): string {
  const tensors = [...new Set(edges.map(getEdgeTensor))].filter((tensor) => tensor !== undefined);
  if (tensors.length !== 1) return tensors.length ? formatCountWithNoun(tensors.length, 'tensor') : '';
  const [{ type, attrs }] = tensors;
  const accessPattern =
    attrs?.extents && attrs.strides && `${formatJson(attrs.extents)} by ${formatJson(attrs.strides)}`;
  return truncateEnd(accessPattern ? String(accessPattern) : formatShape(type), 44);
}

export const getInlineValues = (node: Node) => (node.attrs?.value as Fields | undefined)?.values;

function formatConstant(constant: Node): string {
  const values = getInlineValues(constant);
  if (!Array.isArray(values) || !values.length) {
    const name = /weight|bias|mean|var|scale|zero_point/i.exec(getNodeName(constant).split(/[./]/).at(-1) ?? '')?.[0];
    return truncateEnd(`${name ?? 'const'} ${formatShape(constant.outputs[0].type)}`, 32);
  }
  const texts = values.map((value) =>
    typeof value === 'number' && !Number.isInteger(value) ? formatNumber(value) : formatJson(value),
  );
  return truncateEnd(`= ${texts.join(', ')}`, 26);
}

function buildConstantRows({ incoming }: Node): NodeLabel['constants'] {
  const edges = incoming.filter(({ source }) => source.isInlined);
  const visibleEdges = edges.length > MAX_CONSTANT_ROWS ? edges.slice(0, MAX_CONSTANT_ROWS - 1) : edges;
  const rowsHeight: NodeLabel['constants'] = visibleEdges.map(({ source, change }) => ({
    key: String(source.id),
    text: formatConstant(source),
    change: change ?? source.change,
  }));
  return visibleEdges === edges
    ? rowsHeight
    : [...rowsHeight, { text: `and ${edges.length - visibleEdges.length} more` }];
}

function buildNodeTitles(node: Node): Pick<NodeLabel, 'kind' | 'title' | 'subtitle'> {
  if (node.op === 'Data') return { kind: 'terminal', title: truncateStart(getNodeName(node), 28), subtitle: '' };
  if (node.op === 'NetOutput') {
    const outputName =
      node.incoming.length === 1 && !node.scope.owner ? getEdgeTensor(node.incoming[0])?.name : undefined;
    return { kind: 'terminal', title: truncateStart(outputName ?? 'outputs', 28), subtitle: '' };
  }
  // A plan instruction is labelled with the name of the compute node that it was lowered from.
  const name = String(node.marks?.node ?? getNodeName(node));
  const loopSizes = node.bodies[0]?.attrs?.sizes;
  if (node.op === 'Kernel' && loopSizes)
    return { kind: 'node', title: node.op, subtitle: truncateEnd(`over ${formatJson(loopSizes)}`, 40) };
  if (node.op === 'Load' && node.attrs?.offset)
    return { kind: 'node', title: node.op, subtitle: truncateEnd(`from ${formatJson(node.attrs.offset)}`, 24) };
  const namePrefix =
    name.slice(name.lastIndexOf('/') + 1).startsWith(node.op) && name.split('/').slice(-3, -1).join('/');
  return {
    kind: 'node',
    title: truncateEnd([node.op, node.marks?.op].filter(Boolean).join(' '), 32),
    subtitle: name === node.op ? '' : truncateStart((namePrefix || name).replace(/^\//, ''), 24),
  };
}

export const formatItemTitle = ({ title, lastTitle }: Item) =>
  lastTitle ? `${truncateStart(title, 22)} … ${truncateStart(lastTitle, 22)}` : truncateStart(title, 40);

function measureLabel(label: Omit<NodeLabel, 'width' | 'height'>): NodeLabel {
  const { title, subtitle, tag, constants, open } = label;
  const titleWidth =
    measureTextWidth(title, 'title') + (open === undefined ? 0 : 18) + (tag ? measureTextWidth(tag) + 10 : 0);
  const widths = open
    ? [titleWidth + measureTextWidth(subtitle) + 8]
    : [
        titleWidth,
        measureTextWidth(subtitle),
        ...constants.map(({ text }) => measureTextWidth(text)),
        open === false ? 130 : 30,
      ];
  const rowsHeight = constants.length && constants.length * SIZES.row + 4;
  const height = SIZES.title + (subtitle ? SIZES.subtitle : 0) + rowsHeight + (open === false ? SIZES.bar : 0);
  return { ...label, width: Math.max(...widths) + 2 * SIZES.padding, height };
}

const CHANGE_SIGNS = { added: '+', removed: '−', changed: '~', retyped: '' };

// For an open box, the returned size is a minimum: buildFrame enlarges it to fit the children.
export function buildNodeLabel(item: Item, isOpen: boolean, colouring: Colouring): NodeLabel {
  const { node, key, children } = item;
  const open = children.length ? isOpen : undefined;
  const colour = node && COLOUR_FUNCTIONS[colouring](node);
  const hiddenNodes = open === false ? collectNodes(item) : [];
  const titles = node ? buildNodeTitles(node) : { kind: 'group' as const, title: formatItemTitle(item), subtitle: '' };
  // The tag repeats the colour's meaning as text, for accessibility.
  const tag = colouring === 'stream' || colouring === 'split axis' ? colour?.label : undefined;
  return measureLabel({
    ...titles,
    subtitle: [titles.subtitle, hiddenNodes.length && formatCountWithNoun(hiddenNodes.length, 'node')]
      .filter(Boolean)
      .join(' · '),
    key,
    open,
    tag: [tag, node?.change && CHANGE_SIGNS[node.change]].filter(Boolean).join(' '),
    // The first shape inference retypes nearly every node. Those get no hue, so that other changes stay visible.
    hue: node?.change === 'retyped' && colouring === 'change' ? undefined : colour?.hue,
    change: node?.change,
    constants: node && !open ? buildConstantRows(node) : [],
    segments: countColours(hiddenNodes, colouring).map(({ hue, count }) => ({
      hue,
      fraction: count / hiddenNodes.length,
    })),
  });
}
