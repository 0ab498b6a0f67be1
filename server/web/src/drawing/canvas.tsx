// The SVG canvas, with its mouse and keyboard handlers.
import { useLayoutEffect, useRef } from 'preact/hooks';
import { Camera } from './camera';
import type { Box, Point, Scene } from './scene';
import { ArrowHeads, Backdrop, BoxShape, EdgeShape } from './shapes';

interface Props {
  scene: Scene;
  onSelect(key?: string): void;
  onToggle(key: string): void;
}

const DIRECTIONS: Record<string, Point> = {
  ArrowUp: { x: 0, y: -1 },
  ArrowDown: { x: 0, y: 1 },
  ArrowLeft: { x: -1, y: 0 },
  ArrowRight: { x: 1, y: 0 },
};
const [PAN_STEP, ZOOM_STEP] = [80, 1.3];

const getCentreX = (box: Box) => box.x + box.width / 2;
const hasChange = (box: Box) => [box, ...box.constants].some(({ change }) => change);

// Returns the box nearest to `from` in `direction`. A horizontal move strongly prefers the same row.
function findNeighbour(boxes: Box[], from: Box, direction: Point): Box | undefined {
  const computeDistance = (box: Box) => {
    const [dx, dy] = [getCentreX(box) - getCentreX(from), box.y - from.y];
    if (dx * direction.x + dy * direction.y < 1) return Infinity;
    return direction.y ? Math.abs(dy) + Math.abs(dx) / 4 : Math.abs(dx) + 8 * Math.abs(dy);
  };
  const best = boxes.reduce((nearest, box) => (computeDistance(box) < computeDistance(nearest) ? box : nearest), from);
  return best === from ? undefined : best;
}

// After a new layout, keeps an anchor box at its screen position, and reveals a newly selected or toggled box.
function updateCamera(
  camera: Camera,
  previous: Scene | null,
  { boxes, selection, ...size }: Scene,
  current?: Box,
): void {
  const before = new Map(previous?.boxes.map((box) => [box.key, box]));
  const commonBoxes = boxes.filter(({ key }) => before.has(key));
  const toggled = commonBoxes.find(({ key, open }) => before.get(key)?.open !== open);
  const anchor = current && before.has(current.key) ? current : (toggled ?? commonBoxes[0]);
  if (!anchor) {
    camera.setInitialView(size, current ?? boxes.find(hasChange) ?? boxes[0]);
    return;
  }
  camera.compensateMove(before.get(anchor.key) as Box, anchor);
  if (current && (toggled || selection?.key !== previous?.selection?.key)) camera.revealBox(current);
  if (current?.open && current === toggled) camera.revealBox(boxes[boxes.indexOf(current) + 1]);
}

function useCamera(scene: Scene, current?: Box) {
  const svg = useRef<SVGSVGElement>(null);
  const camera = useRef<Camera>(null);
  const previous = useRef<Scene>(null);
  useLayoutEffect(() => {
    camera.current ??= new Camera(svg.current as SVGSVGElement);
    updateCamera(camera.current, previous.current, scene, current);
    previous.current = scene;
  }, [scene]);
  return { svg, camera };
}

const getTargetKey = (event: Event, name: 'key' | 'toggle') =>
  (event.target as Element).closest<SVGElement>(`[data-${name}]`)?.dataset[name];

export function Canvas({ scene, onSelect, onToggle }: Props) {
  const { boxes, edgePaths, selection } = scene;
  const current = boxes.find(({ key }) => key === selection?.box);
  const { svg, camera } = useCamera(scene, current);
  const controls: [keys: string, label: string, symbol: string, action: () => void][] = [
    ['+=', 'Zoom in', '+', () => camera.current?.scaleBy(ZOOM_STEP)],
    ['-', 'Zoom out', '−', () => camera.current?.scaleBy(1 / ZOOM_STEP)],
    ['0', 'Show all', 'Fit', () => camera.current?.fitScene(scene)],
  ];

  function getKeyAction({ key, shiftKey }: KeyboardEvent): (() => void) | undefined {
    const direction = DIRECTIONS[key];
    if (direction && shiftKey) return () => camera.current?.panBy(-PAN_STEP * direction.x, -PAN_STEP * direction.y);
    if (direction)
      return () => onSelect((current ? (findNeighbour(boxes, current, direction) ?? current) : boxes[0]).key);
    const parent = selection?.ancestors.at(-1);
    if (key === 'Backspace' && parent) return () => onToggle(parent.key);
    if (key === 'Enter' || key === ' ') return () => current && onToggle(current.key);
    return controls.find(([keys]) => keys.includes(key))?.[3];
  }

  function onKeyDown(event: KeyboardEvent): void {
    const action = event.ctrlKey || event.metaKey || event.altKey ? undefined : getKeyAction(event);
    if (action) event.preventDefault();
    action?.();
  }

  // The second click of a double click toggles the box that the first selected, since the layout may have moved in
  // between.
  function onClick(event: MouseEvent): void {
    const toggleKey = getTargetKey(event, 'toggle');
    if (event.detail > 1) {
      if (!toggleKey && current) onToggle(current.key);
    } else if (toggleKey) onToggle(toggleKey);
    else onSelect(getTargetKey(event, 'key'));
  }

  return (
    <>
      <div
        class="canvas"
        role="tree"
        aria-label="Drawing"
        aria-activedescendant={current && `box-${current.key}`}
        tabIndex={0}
        onKeyDown={onKeyDown}
        onClick={onClick}
      >
        <svg ref={svg} role="none">
          <ArrowHeads />
          <g>
            {boxes.map((box) => box.open && <Backdrop key={box.key} box={box} current={box === current} />)}
            {edgePaths.map((edgePath) => (
              <EdgeShape
                key={edgePath.path}
                edgePath={edgePath}
                isHighlighted={current !== undefined && edgePath.endpointKeys.includes(current.key)}
              />
            ))}
            {edgePaths.map(
              ({ path, label }) =>
                label && (
                  <text key={path} class="shape" x={label.x} y={label.y + 3}>
                    {label.text}
                  </text>
                ),
            )}
            {boxes.map((box) => (
              <BoxShape key={box.key} box={box} current={box === current} selected={selection?.key} />
            ))}
          </g>
        </svg>
      </div>
      <div class="zoom">
        {controls.map(([keys, label, symbol, action]) => (
          <button key={label} type="button" aria-label={label} title={`${label} (${keys[0]})`} onClick={action}>
            {symbol}
          </button>
        ))}
      </div>
    </>
  );
}
