// Figures as the page writes them. Times are in seconds.

export const NONE = "–";

export const count = (value) => (value == null ? NONE : value.toLocaleString("en-US"));

export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

export const percent = (share) => (share == null ? NONE : `${Math.round(share * 100)}%`);

export function rate(value) {
  if (value == null) return NONE;
  return value >= 100 ? count(Math.round(value)) : value.toFixed(1);
}

export const clock = (seconds) => new Date(seconds * 1000).toLocaleTimeString("en-GB");

export function duration(seconds) {
  if (seconds == null) return NONE;
  if (seconds >= 1) return `${seconds.toFixed(1)} s`;
  return `${(seconds * 1000).toFixed(seconds > 0.00005 && seconds < 0.001 ? 1 : 0)} ms`;
}

// A wait is read at a glance, so it is less exact than a `duration`.
export const span = (seconds) => (seconds < 10 ? `${seconds.toFixed(1)} s` : age(seconds));

export function age(seconds) {
  if (seconds < 120) return `${Math.max(Math.round(seconds), 0)} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return `${Math.round(seconds / 3600)} h`;
}

export const sum = (items, field) => items.reduce((total, item) => total + (item[field] ?? 0), 0);

// A failure stays listed until others push it out, which can take days.
export function moment(seconds) {
  const date = new Date(seconds * 1000);
  if (date.toDateString() === new Date().toDateString()) return clock(seconds);
  return `${date.toLocaleDateString("en-GB", { day: "numeric", month: "short" })} ${clock(seconds)}`;
}
