// Counts, sizes and times, for people to read.

export const count = (value) => BigInt(value ?? 0).toLocaleString("en");
export const plural = (value, noun) => `${count(value)} ${noun}${Number(value) === 1 ? "" : "s"}`;
export const rounded = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });
export const shape = (extents = []) => `[${extents.join(", ")}]`;

export function size(bytes = 0) {
  const power = Math.min(Math.floor(Math.log2(Number(bytes) || 1) / 10), 4);
  return power ? `${(Number(bytes) / 1024 ** power).toFixed(1)} ${" KMGT"[power]}iB` : `${bytes} B`;
}

export function duration(seconds) {
  const units = [
    [86400, "days"],
    [3600, "h"],
    [60, "min"],
    [1, "s"],
    [1e-3, "ms"],
    [1e-6, "µs"],
  ];
  const [length, unit] = units.find(([least]) => seconds >= least) ?? units.at(-1);
  return `${rounded(seconds / length)} ${unit}`;
}

export const moment = (timestamp) => `${timestamp.slice(0, 19).replace("T", " ")} UTC`;
