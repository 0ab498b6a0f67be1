// The drawing of a version or a diff: toolbar, canvas and panel, synchronised with the URL.
import type { ComponentChildren } from 'preact';
import { useEffect, useMemo, useRef } from 'preact/hooks';
import { credentials } from '../api';
import { useKeys, useLoad } from '../hooks';
import { getLinkWithQuery, navigateTo, type Route, updateQuery } from '../route';
import { ErrorMessage, Select } from '../widgets';
import { Canvas } from './canvas';
import { Inspector, MissingNode } from './inspector';
import type { Colouring, GraphSource, Scene } from './scene';
import { Search } from './search';
import { getHueStyle } from './shapes';
import { Stepper } from './stepper';
import { Summary } from './summary';
import { WorkerClient } from './worker-client';

interface Props extends Pick<Route, 'query'> {
  source: GraphSource;
  children: ComponentChildren; // the version selectors
}

const MAX_LEGEND_ENTRIES = 12;

function Legend({ legend }: Pick<Scene, 'legend'>) {
  return (
    <ul class="legend" aria-label="Legend">
      {legend.slice(0, MAX_LEGEND_ENTRIES).map(({ label, hue }) => (
        <li key={label} style={getHueStyle(hue)}>
          {label}
        </li>
      ))}
      {legend.length > MAX_LEGEND_ENTRIES && <li>{legend.length - MAX_LEGEND_ENTRIES} more</li>}
    </ul>
  );
}

function useScene(source: GraphSource, query: Route['query']) {
  const client = useMemo(() => new WorkerClient(), [JSON.stringify(source)]);
  useEffect(() => () => client.terminate(), [client]);
  const overviewLoad = useLoad(() => client.call('loadGraph', { ...source, token: credentials.token }), [source]);
  const overview = overviewLoad.isBusy ? undefined : overviewLoad.value;
  const available = overview?.colourings ?? [];
  // The default is the last available colouring: COLOURINGS is in pipeline order, and the latest pass is the most
  // relevant.
  const colourings: Colouring[] = source.from === undefined ? available : [...available, 'change'];
  const colouring = colourings.find((name) => name === query.colour) ?? colourings.at(-1) ?? 'operator';
  const view = { toggled: query.flip?.split(' ') ?? [], selected: query.node, around: query.around, colouring };
  const sceneLoad = useLoad(async (signal) => overview && client.call('computeScene', view, signal), [view, !overview]);
  const [scene, error] = [overview && sceneLoad.value, overviewLoad.error ?? sceneLoad.error];
  return { client, overview, colourings, colouring, scene, error, isBusy: !error && (!scene || sceneLoad.isBusy) };
}

export function Drawing({ source, query, children }: Props) {
  const { client, overview, colourings, colouring, scene, error, isBusy } = useScene(source, query);
  const stage = useRef<HTMLDivElement>(null);
  const focusCanvas = () => stage.current?.querySelector<HTMLElement>('.canvas')?.focus();
  // In the neighbourhood view, a node that is selected from outside the canvas becomes the new centre.
  const buildSelectionQuery = (node: string | number) => ({ node, around: query.around && node });
  // Stores in the URL the boxes that were opened to reveal the selection, so that they stay open.
  const buildToggleQuery = (toggled = scene?.toggled) => (query.around ? {} : { flip: toggled?.join(' ') });
  const selectNode = (node?: string) => updateQuery({ node, ...buildToggleQuery() });

  function toggleBox(key: string): void {
    const toggled = scene?.toggled ?? [];
    if (query.around) navigateTo(getLinkWithQuery(buildSelectionQuery(key)));
    else if (scene?.boxes.find((box) => box.key === key)?.open !== undefined)
      updateQuery({
        node: key,
        ...buildToggleQuery(toggled.includes(key) ? toggled.filter((other) => other !== key) : [...toggled, key]),
      });
  }

  function goToNode(id: number): void {
    updateQuery(buildSelectionQuery(id));
    focusCanvas();
  }

  useKeys({ Escape: () => selectNode() });
  useEffect(() => {
    if (scene && document.activeElement === document.body) focusCanvas();
  }, [scene]);

  const selection = scene?.selection;
  const missingNodeId = !isBusy && !selection && /^\d+$/.test(query.node ?? '') && query.node;
  return (
    <div class="drawing">
      <div class="toolbar">
        {children}
        {overview && <Search client={client} onChoose={goToNode} onLeave={focusCanvas} />}
        {colourings.length > 1 && (
          <Select
            label="Colour by"
            value={colouring}
            options={colourings}
            onChange={(colour) => updateQuery({ colour })}
          />
        )}
        {query.around && <a href={getLinkWithQuery({ around: undefined })}>Whole graph</a>}
      </div>
      <div class="stage" ref={stage} aria-busy={isBusy}>
        {overview && source.from !== undefined && (
          <Stepper
            changes={overview.changes}
            selected={query.node}
            skip={query.skip}
            onStep={(id) => updateQuery(buildSelectionQuery(id))}
          />
        )}
        {scene && <Canvas scene={scene} onSelect={selectNode} onToggle={toggleBox} />}
        {scene && colouring !== 'change' && <Legend legend={scene.legend} />}
        <ErrorMessage error={error} />
      </div>
      <aside class="panel" aria-label="Details">
        {selection && (
          <Inspector
            key={selection.key}
            source={source}
            selection={selection}
            getLink={(key) => getLinkWithQuery(buildSelectionQuery(key))}
          />
        )}
        {missingNodeId && <MissingNode source={source} id={missingNodeId} />}
        <div hidden={Boolean(selection || missingNodeId)}>
          {scene && overview && <Summary source={source} overview={overview} />}
        </div>
      </aside>
    </div>
  );
}
