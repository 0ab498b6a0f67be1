// SVG components for boxes and edges.
import { type Box, CHANGES, type EdgePath, SIZES } from './scene';

const { padding, title: TITLE, subtitle: SUBTITLE, row: ROW, bar: BAR, header: HEADER } = SIZES;

const joinNames = (...names: unknown[]) => names.filter(Boolean).join(' ');
export const getHueStyle = (hue?: number) => (hue === undefined ? undefined : { '--hue': hue, '--saturation': 1 });

function ColourBar({ box: { segments, width, height } }: { box: Box }) {
  const [barWidth, y] = [width - 2 * padding, height - BAR + 1];
  let offset = 0;
  return (
    <>
      <rect class="track" x={padding} y={y} width={barWidth} height={4} />
      {segments.map(({ hue, fraction }) => {
        // A segment is at least 3 pixels wide, so that a small fraction is visible.
        const [x, length] = [padding + Math.min(offset, barWidth - 3), Math.max(barWidth * fraction, 3)];
        offset += barWidth * fraction;
        return <rect key={x} class="share" style={getHueStyle(hue)} x={x} y={y} width={length} height={4} />;
      })}
    </>
  );
}

function Constants({ box, selected }: { box: Box; selected?: string }) {
  const top = TITLE + (box.subtitle ? SUBTITLE : 0);
  return box.constants.map((row, index) => (
    <g
      key={row}
      class={joinNames('constant', row.change, row.key && row.key === selected && 'selected')}
      data-key={row.key}
      transform={`translate(0 ${top + index * ROW})`}
    >
      <rect x={4} width={box.width - 8} height={ROW - 1} rx={3} />
      <text x={padding} y={11}>
        {row.text}
      </text>
    </g>
  ));
}

function Heading({ box: { key, open, title, subtitle, tag, width, kind } }: { box: Box }) {
  const isCentred = kind === 'terminal' && !tag;
  return (
    <>
      <text
        class={joinNames('title', isCentred && 'centred')}
        x={isCentred ? width / 2 : padding + (open === undefined ? 0 : 18)}
        y={17.5}
      >
        {title}
        {open && (
          <tspan class="subtitle" dx={8}>
            {subtitle}
          </tspan>
        )}
      </text>
      {!open && subtitle && (
        <text class="subtitle" x={padding} y={TITLE + 5}>
          {subtitle}
        </text>
      )}
      {tag && (
        <text class="tag" x={width - padding + 2} y={17}>
          {tag}
        </text>
      )}
      {open !== undefined && (
        <g class="toggle" data-toggle={key}>
          <rect x={2} y={2} width={24} height={HEADER - 5} rx={5} />
          <path d={open ? 'M10 11l4.5 4.5l4.5 -4.5' : 'M12 8.5l4.5 4.5l-4.5 4.5'} />
        </g>
      )}
    </>
  );
}

const getBoxAttributes = (box: Box) => ({
  'data-key': box.key,
  transform: `translate(${box.x} ${box.y})`,
  style: getHueStyle(box.hue),
});

// The outline of an open box, drawn below the edges. BoxShape draws its heading above them.
export function Backdrop({ box, current }: { box: Box; current: boolean }) {
  return (
    <g {...getBoxAttributes(box)} class={joinNames('backdrop', box.change, current && 'selected')}>
      <rect class="outline" width={box.width} height={box.height} rx={10} />
    </g>
  );
}

export function BoxShape({ box, current, selected }: { box: Box; current: boolean; selected?: string }) {
  const { key, kind, open, change, title, subtitle, tag, width, height } = box;
  return (
    <g
      {...getBoxAttributes(box)}
      id={`box-${key}`}
      class={joinNames('box', kind, open && 'open', change, current && 'selected')}
      role="treeitem"
      aria-label={joinNames(title, subtitle, change ?? tag)}
      aria-selected={current}
      aria-expanded={open}
    >
      {open === false && <rect class="outline under" x={3} y={3} width={width} height={height} rx={7} />}
      {!open && <rect class="outline" width={width} height={height} rx={kind === 'terminal' ? 13 : 7} />}
      <Heading box={box} />
      <Constants box={box} selected={selected} />
      {open === false && <ColourBar box={box} />}
    </g>
  );
}

export function EdgeShape({
  edgePath: { path, change, isControl, isUnrouted, hasArrow },
  isHighlighted,
}: {
  edgePath: EdgePath;
  isHighlighted: boolean;
}) {
  const head = hasArrow ? `url(#head-${change ?? (isHighlighted ? 'lit' : 'plain')})` : undefined;
  return (
    <path
      class={joinNames('wire', change, isControl && 'control', isUnrouted && 'loose', isHighlighted && 'lit')}
      d={path}
      marker-end={head}
    />
  );
}

export function ArrowHeads() {
  return (
    <defs>
      {['plain', 'lit', ...CHANGES].map((name) => (
        <marker
          key={name}
          id={`head-${name}`}
          class={name}
          orient="auto"
          markerUnits="userSpaceOnUse"
          overflow="visible"
        >
          <path d="M-6 -3.2L0.5 0L-6 3.2z" />
        </marker>
      ))}
    </defs>
  );
}
