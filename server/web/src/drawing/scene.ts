// The messages between the main thread and the worker. The worker holds the graph, and sends only what is visible.
import type { Difference, Fields } from '../responses';

// A node is "retyped" if only the types of its tensors changed.
export const CHANGES = ['added', 'removed', 'changed', 'retyped'] as const;
export type Change = (typeof CHANGES)[number];
export const COLOURINGS = ['operator', 'partition', 'stream', 'split axis'] as const;
export type Colouring = (typeof COLOURINGS)[number] | 'change';

export const SIZES = { title: 26, subtitle: 12, row: 16, bar: 12, header: 28, padding: 10 };

export interface GraphSource {
  graph: string;
  version: number;
  from?: number; // the base version of a diff
}

export interface Overview {
  changes: [id: number, change: Change][]; // from top to bottom
  scopeChanges: Difference[];
  colourings: Colouring[]; // the colourings that colour at least one node
}

// A key identifies a box: it is a node id, or the generated key of a group or scope.
export interface View {
  toggled: string[]; // the keys of the boxes whose open state differs from the initial one
  selected?: string;
  around?: string;
  colouring: Colouring;
}

export interface Colour {
  label: string;
  hue: number;
}

export interface Point {
  x: number;
  y: number;
}

export interface Size {
  width: number;
  height: number;
}

export interface NodeLabel extends Size {
  key: string;
  kind: 'node' | 'terminal' | 'group';
  open?: boolean; // undefined for a box without children
  title: string;
  subtitle: string;
  tag: string;
  hue?: number;
  change?: Change;
  constants: { key?: string; text: string; change?: Change }[];
  segments: { hue: number; fraction: number }[]; // of a closed box: the fraction of its nodes with each hue
}

export type Box = NodeLabel & Point;

export interface EdgePath {
  path: string;
  endpointKeys: string[]; // the keys of the source and target boxes
  label?: Point & { text: string };
  change?: Change;
  isControl: boolean;
  isUnrouted: boolean; // drawn as a direct curve, which can cross boxes
  hasArrow: boolean;
}

export interface Scene extends Size {
  boxes: Box[]; // in pre-order
  edgePaths: EdgePath[];
  toggled: string[]; // View.toggled, plus the boxes that were opened to reveal the selection
  legend: (Colour & { count: number })[];
  selection?: Selection;
}

export interface NodeReference {
  id: number;
  label: string;
  op: string;
}

export interface Connection {
  name: string;
  type: string;
  nodes: NodeReference[];
  change?: Change;
}

export interface Selection {
  key: string;
  box?: string;
  ancestors: { key: string; title: string }[]; // the enclosing boxes, outermost first
  title: string;
  name: string;
  scopeAttrs?: Fields; // of the selected scope, or of the selected node's first body
  contents: [op: string, count: number][];
  node?: {
    id: number;
    change?: Change;
    differences: Difference[];
    inputs: Connection[];
    outputs: Connection[];
    weights: NodeReference[]; // the node and its constant inputs, if their values are not stored inline
    calls?: string;
  };
}

export interface WorkerMethods {
  loadGraph(request: GraphSource & { token: string }): Promise<Overview>;
  computeScene(view: View): Scene;
  searchNodes(text: string): { total: number; matches: NodeReference[] };
}
