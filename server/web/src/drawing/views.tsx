// The version view and the diff view.
import { useLayoutEffect } from 'preact/hooks';
import type { Version } from '../responses';
import { getLinkWithQuery, navigateTo, type Route, updateQuery } from '../route';
import { Select } from '../widgets';
import { Drawing } from './drawing';

interface Props extends Pick<Route, 'query'> {
  graph: string;
  versions: Version[];
}

// Writes the selected versions to the URL, so that the link stays valid after the head moves.
function VersionedDrawing({ graph, versions, query, selection }: Props & { selection: Record<string, number> }) {
  useLayoutEffect(() => {
    if (Object.keys(selection).some((name) => !query[name])) updateQuery(selection);
  });
  const options = versions.map(({ version, pass }): [number, string] => [version, `${version} · ${pass}`]);
  const source = { graph, version: selection.version ?? selection.to, from: selection.from };
  return (
    <Drawing source={source} query={query}>
      {Object.entries(selection).map(([name, value]) => (
        <Select
          key={name}
          label={name[0].toUpperCase() + name.slice(1)}
          value={value}
          options={options}
          onChange={(version) => navigateTo(getLinkWithQuery({ [name]: version, flip: undefined }))}
        />
      ))}
    </Drawing>
  );
}

export function VersionView(props: Props) {
  return <VersionedDrawing {...props} selection={{ version: Number(props.query.version ?? props.versions.length) }} />;
}

export function DiffView(props: Props) {
  const to = Number(props.query.to ?? props.versions.length);
  return <VersionedDrawing {...props} selection={{ from: Number(props.query.from ?? Math.max(to - 1, 1)), to }} />;
}
