// Formats numbers, times and JSON values for display.
import type { Json, Totals } from './responses';

export const formatCount = (value: number) => value.toLocaleString('en');
export const formatCountWithNoun = (value: number, noun: string) =>
  `${formatCount(value)} ${noun}${value === 1 ? '' : 's'}`;
export const formatCompact = (value: number) =>
  value.toLocaleString('en', { notation: 'compact', maximumSignificantDigits: 3 });
export const formatFlops = ({ flops, flops_unknown_nodes: unknownCount }: Totals) =>
  unknownCount
    ? `${formatCompact(flops)} (${formatCountWithNoun(unknownCount, 'node')} unknown)`
    : formatCompact(flops);
// Rounds to `digits` significant digits. The API encodes non-finite numbers as strings, which are returned unchanged.
export const formatNumber = (value: number | string, digits = 4) => {
  if (typeof value === 'string') return value;
  const roundedValue = Number(value.toPrecision(digits));
  return roundedValue && Math.abs(roundedValue) < 1e-3 ? roundedValue.toExponential() : String(roundedValue);
};

export function formatBytes(value: number): string {
  const units = ['B', 'kB', 'MB', 'GB', 'TB'];
  const power = Math.min(Math.floor(Math.log10(Math.max(value, 1)) / 3), units.length - 1);
  return `${formatNumber(value / 1000 ** power, 3)} ${units[power]}`;
}

export const formatDuration = (ms: number) =>
  ms < 1000 ? `${formatNumber(ms, ms < 10 ? 2 : 3)} ms` : `${formatNumber(ms / 1000, 3)} s`;
export const formatTimestamp = (iso: string) =>
  new Date(iso).toLocaleString([], { dateStyle: 'medium', timeStyle: 'short' });

export const truncateEnd = (text: string, maxLength: number) =>
  text.length > maxLength ? `${text.slice(0, maxLength - 1)}…` : text;
// For node names, whose suffix is more specific than their prefix.
export const truncateStart = (text: string, maxLength: number) =>
  text.length > maxLength ? `…${text.slice(1 - maxLength)}` : text;

// Formats `value` like JSON, without quotes and without the outermost braces.
export function formatJson(value: Json, isNested = false): string {
  if (Array.isArray(value)) return `[${value.map((item) => formatJson(item, true)).join(', ')}]`;
  // JSON.parse has rounded a 64-bit integer of this magnitude, so its last digits are unreliable.
  if (typeof value === 'number' && Math.abs(value) >= 2 ** 53 && Math.abs(value) <= 2 ** 64)
    return `≈${value.toExponential(3)}`;
  if (value === null || typeof value !== 'object') return String(value);
  const pairs = Object.entries(value).map(([key, item]) => `${key}: ${formatJson(item, true)}`);
  return isNested ? `{${pairs.join(', ')}}` : pairs.join(', ');
}
