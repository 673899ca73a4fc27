// Figures as text, the same in every locale.

const count = new Intl.NumberFormat("en", { maximumFractionDigits: 2 }).format;
const significant = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 }).format;
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
const amount = (value) => (Number.isInteger(value) ? count(value) : significant(value));
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const percent = (share) => (share > 0 && share < 0.005 ? "<1%" : `${Math.round(100 * share)}%`);

const TIME_UNITS = [
  [86400, "d"],
  [3600, "h"],
  [60, "m"],
  [1, "s"],
];

// A point in the run, in all the units that it needs: "2d 3h 10s".
function moment(seconds) {
  let rest = Math.round(seconds * 1000);
  const parts = [];
  for (const [size, unit] of TIME_UNITS) {
    const whole = size === 1 ? rest / 1000 : Math.floor(rest / (size * 1000));
    if (whole) parts.push(`${whole}${unit}`);
    rest -= whole * size * 1000;
  }
  return parts.join(" ") || "0s";
}

// A length of time, in at most two units.
function duration(seconds) {
  if (seconds > 0 && seconds < 0.9995) return `${Math.round(seconds * 1000)}ms`;
  const step = seconds < 60 ? 0.1 : seconds < 3600 ? 1 : seconds < 86400 ? 60 : 3600;
  return moment(Math.round(seconds / step) * step);
}

// A figure of a queue wait, such as "p95". It has no end where it falls on a Pod that never started.
const waited = (wait, key) => (wait.never.includes(key) ? Infinity : wait[key]);
const waitText = (wait, key) => (wait.never.includes(key) ? "never" : duration(wait[key]));
const longerWaitFirst = (a, b, key) => (waited(b, key) > waited(a, key)) - (waited(b, key) < waited(a, key));
