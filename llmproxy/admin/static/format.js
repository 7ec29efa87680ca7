export const NONE = "–";

export const count = (value) => (value == null ? NONE : value.toLocaleString("en-US"));

export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

export const percent = (share) => (share == null ? NONE : `${Math.round(share * 100)}%`);

export const rate = (value) => (value == null ? NONE : value >= 100 ? count(Math.round(value)) : value.toFixed(1));

export const clock = (seconds) => new Date(seconds * 1000).toLocaleTimeString("en-GB");

export function duration(seconds) {
  if (seconds == null) return NONE;
  if (seconds >= 1) return `${seconds.toFixed(1)} s`;
  return `${(seconds * 1000).toFixed(seconds > 0.00005 && seconds < 0.001 ? 1 : 0)} ms`;
}
