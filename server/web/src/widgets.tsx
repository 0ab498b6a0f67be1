// Components that several views share.
import type { ComponentChildren } from 'preact';
import { useState } from 'preact/hooks';
import { formatCount } from './format';

export function ErrorMessage({ error }: { error?: Error }) {
  return error ? (
    <p class="problem" role="alert">
      {error.message}
    </p>
  ) : null;
}

export function DefinitionList({ pairs }: { pairs: [string, ComponentChildren][] }) {
  return (
    <dl class="pairs">
      {pairs.map(([name, value]) => (
        <div key={name}>
          <dt>{name}</dt>
          <dd>{value}</dd>
        </div>
      ))}
    </dl>
  );
}

// Returns the visible prefix of `items`, and a button that extends it by `pageSize` items.
export function usePagination<Item>(items: Item[], pageSize: number): [Item[], ComponentChildren] {
  const [visibleCount, setVisibleCount] = useState(pageSize);
  const moreButton = items.length > visibleCount && (
    <button type="button" class="more" onClick={() => setVisibleCount(visibleCount + pageSize)}>
      Show more ({formatCount(items.length - visibleCount)} left)
    </button>
  );
  return [items.slice(0, visibleCount), moreButton];
}

// A heading that starts with "#" marks a numeric column.
export function DataTable({ headings, children }: { headings: string[]; children: ComponentChildren }) {
  return (
    <div class="scrolls">
      <table>
        <thead>
          <tr>
            {headings.map((heading) => (
              <th key={heading} class={heading.startsWith('#') ? 'number' : undefined}>
                {heading.replace(/^#/, '')}
              </th>
            ))}
          </tr>
        </thead>
        <tbody>{children}</tbody>
      </table>
    </div>
  );
}

interface SelectProps {
  label: string;
  value: string | number;
  options: (string | [value: string | number, text: string])[];
  onChange(value: string): void;
}

export function Select({ label, value, options, onChange }: SelectProps) {
  return (
    <label class="choice">
      <span>{label}</span>
      <select aria-label={label} value={value} onChange={(event) => onChange(event.currentTarget.value)}>
        {options
          .map((option) => (typeof option === 'string' ? [option, option] : option))
          .map(([key, text]) => (
            <option key={key} value={key}>
              {text}
            </option>
          ))}
      </select>
    </label>
  );
}
