// Types of the API responses, limited to the fields that the page reads. /v1/openapi.json describes them.

export type Json = null | boolean | number | string | Json[] | { [key: string]: Json };
export type Fields = Record<string, Json>;

export interface Session {
  actor: string;
  access: 'read' | 'write';
  signed_in: boolean;
}

export interface GraphListEntry {
  name: string;
  version: number;
  nodes: number;
  pass: string;
  actor: string;
  updated_at: string;
}

export interface Version {
  version: number;
  pass: string;
  params: Fields;
  actor: string;
  message: string | null;
  created_at: string;
  nodes: number;
  duration_ms: number;
}

export interface Param {
  name: string;
  type: 'boolean' | 'integer' | 'number' | 'string' | 'array' | 'object' | 'nodes';
  summary: string;
  required?: boolean;
  default?: Json;
  minimum?: number;
  maximum?: number;
  choices?: string[];
}

export interface Pass {
  name: string;
  summary: string;
  params: Param[];
}

export interface Pipeline {
  name: string;
  version: number;
  message: string | null;
}

export interface Comparison {
  verdict: 'equal' | 'different' | 'unrunnable' | 'inconclusive';
  reason?: string;
  interface?: string[];
  outputs?: { name: string; error?: number | string; mismatch?: string }[];
  first_divergence?: { name: string; node: number };
}

export interface Totals {
  operator_count: number;
  parameters: number;
  weight_bytes: number;
  flops: number;
  flops_unknown_nodes: number;
}

export interface Report {
  before?: Totals;
  after?: Totals;
  passes: { name: string; changed: boolean; version?: number; stats: Fields; notes: Remark[] }[];
}

export interface Remark {
  node?: number;
  name?: string;
  reason: string;
}

export interface Run {
  status: 'running' | 'committed' | 'unchanged' | 'dry-run' | 'failed' | 'cancelled';
  progress?: { step: number; steps: number; pass: string };
  report: Report | null;
  error: string | null;
}

export interface QueryResult {
  columns: string[];
  rows: Json[][];
}

export interface OutlineNode {
  id: number;
  name: string;
  op: string;
  calls?: number;
  attrs?: Fields;
  marks?: Fields;
  inputs: [source?: number, port?: number, capture?: number][];
  outputs: { name: string; type?: string; attrs?: Fields }[];
}

export interface OutlineScope {
  id: number;
  name?: string;
  owner?: number;
  slot?: string;
  attrs?: Fields;
  nodes: OutlineNode[];
}

export interface Difference {
  field: string;
  from: string | null;
  to: string | null;
  largest_difference?: number | string; // the largest absolute difference between two weight tensors
  differing?: number;
}

export interface Diff {
  nodes: { changed: { id: number; changes: Difference[] }[] };
  scopes: { changed: { id: number; name?: string; changes: Difference[] }[] };
}

export interface RelatedNode {
  graph?: string;
  version: number;
  id: number;
  name: string;
  op: string;
  deleted_at?: string | null;
}

interface NodeChange extends Pick<Version, 'version' | 'pass' | 'actor' | 'message' | 'created_at'> {
  graph: string;
  change: string;
  rule: string | null;
  fields?: Difference[];
  deleted_at: string | null;
}

export interface NodeResponse extends RelatedNode {
  domain: string;
  attrs: Fields;
  marks?: Fields;
  changes: NodeChange[];
  sources: RelatedNode[];
  heirs: RelatedNode[];
}

export interface Summary extends Version, Totals {
  opset: number;
  operators: Record<string, number>;
  flops_assume: Fields;
}

export interface Statistics {
  attribute: string;
  dtype: string;
  count: number;
  bytes: number;
  zeros?: number;
  nans?: number;
  infinities?: number;
  min: number;
  max: number;
  mean: number;
  deviation: number;
  histogram?: number[];
}
