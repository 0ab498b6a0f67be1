// A bar chart of one value for each version.
import { links } from '../route';

const MAX_BARS = 60;

interface Props {
  graph: string;
  title: string;
  values: number[]; // values[i] belongs to version i + 1
  formatValue(value: number): string;
}

export function Chart({ graph, title, values, formatValue }: Props) {
  const bars = values.map((value, index) => ({ value, version: index + 1 })).slice(-MAX_BARS);
  const maxValue = Math.max(1, ...bars.map(({ value }) => value));
  const [first, last] = [values[0], values.at(-1)];
  const growth = first && last !== undefined ? Math.round((100 * (last - first)) / first) : 0;
  return (
    <figure class="card chart" aria-label={title}>
      <figcaption>
        <span class="muted">{title}</span>
        <strong>{last === undefined ? '…' : formatValue(last)}</strong>
        {growth !== 0 && <span class="muted">{`${growth > 0 ? '+' : '−'}${Math.abs(growth)}% since v1`}</span>}
      </figcaption>
      <div class="bars">
        {bars.map(({ value, version }) => (
          <a
            key={version}
            href={links.drawing(graph, { version })}
            title={`v${version}: ${formatValue(value)}`}
            tabIndex={-1}
            data-label={version % Math.ceil(bars.length / 12) ? '' : `v${version}`}
          >
            <span style={{ height: `${(100 * value) / maxValue}%` }} />
          </a>
        ))}
      </div>
    </figure>
  );
}
