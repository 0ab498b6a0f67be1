// Routing. The URL fragment holds the state of the view, so every view has a shareable link.
import { useLayoutEffect, useState } from 'preact/hooks';
import { formatQuery, getGraphPath, type Query } from './api';

export interface Route {
  path: string[];
  query: Record<string, string | undefined>;
}

export function getCurrentRoute(): Route {
  const [, path, query] = location.hash.match(/^#?([^?]*)(.*)/s) ?? [];
  return { path: path.split('/').filter(Boolean), query: Object.fromEntries(new URLSearchParams(query)) };
}

export function useRoute(): Route {
  const [route, setRoute] = useState(getCurrentRoute);
  useLayoutEffect(() => {
    window.onhashchange = () => setRoute(getCurrentRoute());
  }, []);
  return route;
}

export const links = {
  graphs: (query?: Query) => `#/${formatQuery(query)}`,
  drawing: (graph: string, query?: Query) => `#/${getGraphPath(graph, formatQuery(query))}`,
  timeline: (graph: string) => `#/${getGraphPath(graph, '/timeline')}`,
  diff: (graph: string, query?: Query) => `#/${getGraphPath(graph, `/diff${formatQuery(query)}`)}`,
  sql: (query?: Query) => `#/sql${formatQuery(query)}`,
};

// Returns the current link with the parameters in `query` replaced.
export function getLinkWithQuery(query: Query): string {
  const route = getCurrentRoute();
  return `#/${route.path.join('/')}${formatQuery({ ...route.query, ...query })}`;
}

export const navigateTo = (link: string) => location.assign(link);

// Replaces query parameters without adding a history entry. Browsers throttle navigations at the rate of key repeat,
// but not replaceState.
export function updateQuery(query: Query): void {
  history.replaceState(null, '', getLinkWithQuery(query));
  dispatchEvent(new HashChangeEvent('hashchange'));
}
