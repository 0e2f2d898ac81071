// @ts-check

/** @param {number} n */
export const count = (n) => n.toLocaleString("en");

/** @param {number} n */
export function bytes(n) {
  let unit = 0;
  for (; n >= 1024; unit++) n /= 1024;
  return unit ? `${n.toFixed(1)} ${" KMGTPE"[unit]}iB` : `${Math.round(n)} B`;
}

/** @param {number} ms */
export function span(ms) {
  const seconds = Math.max(0, ms / 1000);
  if (seconds >= 86400) return `${Math.floor(seconds / 86400)} d`;
  if (seconds >= 3600) return `${Math.floor(seconds / 3600)} h`;
  return seconds >= 60 ? `${Math.floor(seconds / 60)} min` : `${Math.floor(seconds)} s`;
}

/** @param {number} ms */
export const ago = (ms) => `${span(ms)} ago`;

/** @param {number} ms */
export const took = (ms) => (ms < 10_000 ? `${ms.toFixed(1)} ms` : span(ms));

/**
 * The time of day, with the date unless that is today.
 * @param {string | number} time
 */
export function clock(time) {
  const date = new Date(time);
  const day = date.toDateString() === new Date().toDateString() ? "" : `${date.toLocaleDateString("en", { month: "short", day: "numeric" })} `;
  return day + date.toLocaleTimeString("en-GB");
}
