// The client of the HTTP API, used by the page and by its worker.

export class ApiError extends Error {
  constructor(
    readonly status: number,
    detail: string,
  ) {
    super(detail);
  }
}

export type Query = Record<string, string | number | undefined>;
interface RequestOptions {
  query?: Query;
  body?: object;
  headers?: Record<string, string>;
  signal?: AbortSignal;
}

export const credentials = { token: '', onUnauthorized: () => {} };

export function formatQuery(query: Query = {}): string {
  const entries = Object.entries(query).filter(([, value]) => value !== undefined && value !== '');
  return entries.length ? `?${new URLSearchParams(entries.map(([key, value]) => [key, String(value)]))}` : '';
}

// The URL is relative to this script, so that a proxy can serve Passbook under a path prefix.
const buildUrl = (path: string, query?: Query) => new URL(`../v1/${path}${formatQuery(query)}`, import.meta.url);
const getAuthorizationHeaders = (): Record<string, string> =>
  credentials.token ? { Authorization: `Bearer ${credentials.token}` } : {};

export const getGraphPath = (graph: string, suffix = '') => `graphs/${encodeURIComponent(graph)}${suffix}`;

async function checkResponse(response: Response): Promise<Response> {
  if (response.ok) return response;
  if (response.status === 401) credentials.onUnauthorized();
  const problem = await response.json().catch(() => ({}));
  throw new ApiError(response.status, problem.detail ?? `the server responded with HTTP status ${response.status}`);
}

const UNREACHABLE_MESSAGE = 'the server cannot be reached';

// Sends a POST if `body` is given, and otherwise a GET. Throws ApiError on failure.
export async function sendRequest(
  path: string,
  { query, body, headers, signal }: RequestOptions = {},
): Promise<Response> {
  const pending = fetch(buildUrl(path, query), {
    method: body ? 'POST' : 'GET',
    headers: { ...getAuthorizationHeaders(), ...headers },
    body: body && JSON.stringify(body),
    signal,
  });
  return checkResponse(await pending.catch(() => Promise.reject(new ApiError(0, UNREACHABLE_MESSAGE))));
}

export async function fetchJson<Result>(path: string, options?: RequestOptions): Promise<Result> {
  return (await sendRequest(path, options)).json();
}

// Fetches every page of a list route, and returns the concatenation of their `key` arrays.
export async function fetchAllPages<Item>(path: string, key: string): Promise<Item[]> {
  const items: Item[] = [];
  let after: string | undefined;
  do {
    const page = await fetchJson<Record<string, Item[]> & { next?: string }>(path, { query: { after, limit: 10000 } });
    items.push(...page[key]);
    after = page.next;
  } while (after !== undefined);
  return items;
}

// Uses XMLHttpRequest, because fetch cannot report upload progress.
export async function uploadFile<Result>(
  path: string,
  query: Query,
  file: Blob,
  onProgress: (fraction: number) => void,
) {
  const response = await new Promise<Response>((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open('PUT', buildUrl(path, query));
    for (const header of Object.entries(getAuthorizationHeaders())) request.setRequestHeader(...header);
    request.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    request.onload = () => resolve(new Response(request.responseText, { status: request.status }));
    request.onerror = () => reject(new ApiError(0, UNREACHABLE_MESSAGE));
    request.send(file);
  });
  return (await checkResponse(response)).json() as Promise<Result>;
}

// Saves the response as a file. A plain link cannot send the Authorization header.
export async function downloadFile(path: string, options: RequestOptions, defaultFileName = 'download'): Promise<void> {
  const response = await sendRequest(path, options);
  const link = document.createElement('a');
  link.download = response.headers.get('Content-Disposition')?.match(/filename="(.*)"/)?.[1] ?? defaultFileName;
  link.href = URL.createObjectURL(await response.blob());
  link.click();
  URL.revokeObjectURL(link.href);
}
