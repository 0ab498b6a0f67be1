// The Web Worker. It holds the model of one drawing and does all work that scales with the model's size, so the main
// thread never blocks.
import { credentials } from '../api';
import {
  COLOURINGS,
  type GraphSource,
  type Overview,
  type Scene,
  type View,
  type WorkerMethods,
} from '../drawing/scene';
import { COLOUR_FUNCTIONS, countColours } from './colours';
import { computeGeometry, type Geometry } from './geometry';
import { loadModel, type Model } from './model';
import { describeSelection, resolveKey, searchNodes } from './selection';
import { buildFullTree, buildNeighbourhoodTree, collectAncestors, collectNodes, type Item, type Tree } from './tree';

let model: Model;
let fullTree: Tree;
// The latest geometry. Most selection changes reuse it.
let cache: { key: string; geometry: Geometry; legend: Scene['legend'] } | undefined;

async function loadGraph({ token, ...source }: GraphSource & { token: string }): Promise<Overview> {
  credentials.token = token;
  model = await loadModel(source);
  const isDiff = source.from !== undefined;
  fullTree = buildFullTree(model, isDiff);
  const nodes = [...model.nodes.values()];
  return {
    changes: isDiff
      ? collectNodes(fullTree.root).flatMap(({ id, change }) => (change ? [[id, change] as const] : []))
      : [],
    scopeChanges: model.scopeChanges,
    colourings: COLOURINGS.filter((colouring) => nodes.some(COLOUR_FUNCTIONS[colouring])),
  };
}

function computeOpenItems(tree: Tree, { toggled, selected }: View): Set<Item> {
  const openItems = new Set(tree.initiallyOpen);
  for (const key of new Set(toggled)) {
    const item = tree.items.get(key);
    if (item?.parent && item.children.length && !openItems.delete(item)) openItems.add(item);
  }
  for (const ancestor of collectAncestors(resolveKey(model, tree, selected).item)) openItems.add(ancestor);
  return openItems;
}

function computeScene(view: View): Scene {
  const centre = model.nodes.get(Number(view.around));
  const tree = centre ? buildNeighbourhoodTree(model, centre) : fullTree;
  const openItems = computeOpenItems(tree, view);
  const toggled = [...new Set([...openItems, ...tree.initiallyOpen])]
    .filter((item) => openItems.has(item) !== tree.initiallyOpen.has(item))
    .map((item) => item.key)
    .sort();
  const key = JSON.stringify([toggled, view.around, view.colouring]);
  if (cache?.key !== key)
    cache = {
      key,
      geometry: computeGeometry(tree, openItems, view.colouring),
      legend: countColours(model.nodes.values(), view.colouring),
    };
  return { ...cache.geometry, legend: cache.legend, toggled, selection: describeSelection(model, tree, view.selected) };
}

const methods: WorkerMethods = { loadGraph, computeScene, searchNodes: (text) => searchNodes(model, text) };

self.onmessage = async ({
  data: [method, argument],
  ports: [responsePort],
}: MessageEvent<[keyof WorkerMethods, never]>) => {
  try {
    responsePort.postMessage({ value: await methods[method](argument) });
  } catch (error) {
    responsePort.postMessage({
      error: { message: (error as Error).message, status: (error as { status?: number }).status },
    });
  }
};
