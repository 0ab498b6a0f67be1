// The entry point and the components common to all views: navigation, theme and sign-in.
import { render } from 'preact';
import { useLayoutEffect, useState } from 'preact/hooks';
import { ApiError, credentials, fetchAllPages, fetchJson, getGraphPath } from './api';
import { DiffView, VersionView } from './drawing/views';
import { CanWriteContext, useLoad } from './hooks';
import type { Session, Version } from './responses';
import { links, type Route, useRoute } from './route';
import { Console } from './views/console';
import { Graphs } from './views/graphs';
import { SignIn } from './views/sign-in';
import { Timeline } from './views/timeline';
import { ErrorMessage, Select } from './widgets';

function GraphViews({ route: { path, query } }: { route: Route }) {
  const [, graph, view] = path;
  const [writeCount, setWriteCount] = useState(0);
  // Reloaded when the URL changes, since it can name a version that another client has just added.
  const history = useLoad(
    () => fetchAllPages<Version>(getGraphPath(graph, '/history'), 'versions'),
    [view, query.version, query.to, writeCount],
  );
  const needsHead = view !== 'timeline' && !query.version && !query.to;
  if (!history.value || (needsHead && history.isBusy)) return <ErrorMessage error={history.error} />;
  const props = { graph, versions: history.value, query };
  if (view === 'timeline') return <Timeline {...props} onWrite={() => setWriteCount((count) => count + 1)} />;
  return view === 'diff' ? <DiffView {...props} /> : <VersionView {...props} />;
}

function View({ route }: { route: Route }) {
  const [section, graph] = route.path;
  if (section === 'sql') return <Console query={route.query} />;
  return section === 'graphs' && graph ? <GraphViews key={graph} route={route} /> : <Graphs query={route.query} />;
}

function Navigation({ route: { path, query } }: { route: Route }) {
  const graph = path[0] === 'graphs' ? path[1] : query.graph;
  const currentTab = path[0] === 'graphs' ? (path[2] ?? 'drawing') : path[0];
  const version = query.version ?? query.to;
  const tabs = graph
    ? [
        ['Drawing', links.drawing(graph, { version })],
        ['Timeline', links.timeline(graph)],
        ['Diff', links.diff(graph, { to: version })],
      ]
    : [];
  useLayoutEffect(() => {
    document.title = [graph, currentTab, 'Passbook'].filter(Boolean).join(' · ');
  }, [graph, currentTab]);
  return (
    <nav aria-label="Views">
      <a class="brand" href={links.graphs()}>
        <img src="page/icon.svg" alt="" />
        Passbook
      </a>
      {graph && <strong>{graph}</strong>}
      {[...tabs, ['SQL', links.sql({ graph })]].map(([name, link]) => (
        <a key={name} class="tab" href={link} aria-current={name.toLowerCase() === currentTab ? 'page' : undefined}>
          {name}
        </a>
      ))}
    </nav>
  );
}

function ThemeChoice() {
  const [theme, setTheme] = useState(localStorage.getItem('theme') ?? 'system');
  useLayoutEffect(() => {
    document.documentElement.dataset.theme = theme;
    localStorage.setItem('theme', theme);
  }, [theme]);
  return <Select label="Theme" value={theme} options={['system', 'light', 'dark']} onChange={setTheme} />;
}

function App() {
  const route = useRoute();
  const [attempt, setAttempt] = useState(0);
  const session = useLoad(() => {
    credentials.token = sessionStorage.getItem('token') ?? '';
    return fetchJson<Session>('session');
  }, [attempt]);
  const reloadSession = () => setAttempt(attempt + 1);
  // A token can be revoked at any time.
  credentials.onUnauthorized = () => session.value && !session.isBusy && reloadSession();
  const isUnauthorized = session.error instanceof ApiError && session.error.status === 401;

  function signIn(token: string): void {
    if (token) sessionStorage.setItem('token', token);
    else sessionStorage.removeItem('token');
    reloadSession();
  }

  return (
    <CanWriteContext value={session.value?.access === 'write'}>
      <header>
        <Navigation route={route} />
        <ThemeChoice />
        {session.value?.signed_in && (
          <span class="row">
            {session.value.actor}
            {session.value.access === 'read' && <span class="muted">read-only</span>}
            <button type="button" onClick={() => signIn('')}>
              Sign out
            </button>
          </span>
        )}
      </header>
      <main>
        {session.value && <View route={route} />}
        {isUnauthorized && <SignIn error={credentials.token ? session.error : undefined} onToken={signIn} />}
        {!isUnauthorized && <ErrorMessage error={session.error} />}
      </main>
    </CanWriteContext>
  );
}

render(<App />, document.body);
