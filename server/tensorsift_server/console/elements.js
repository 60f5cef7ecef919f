// Decodes a tensor's bytes, and writes its elements exactly. 64-bit integers are BigInts throughout.

const ARRAYS = {
  bool: Uint8Array,
  int8: Int8Array,
  int16: Int16Array,
  int32: Int32Array,
  int64: BigInt64Array,
  uint8: Uint8Array,
  uint16: Uint16Array,
  uint32: Uint32Array,
  uint64: BigUint64Array,
  float16: Uint16Array,
  bfloat16: Uint16Array,
  float32: Float32Array,
  float64: Float64Array,
};
/** The bits of precision, and the least exponent, of the floats that are narrower than JavaScript's. */
const NARROW = { float16: [11, -14], bfloat16: [8, -126], float32: [24, -126] };

/** "float32" for "DTYPE_FLOAT32". */
export const dtypeName = (dtype) => dtype.replace("DTYPE_", "").toLowerCase();
export const isFloat = (dtype) => dtype.includes("float");
export const elementCount = (shape = []) => shape.reduce((product, extent) => product * BigInt(extent), 1n);
export const byteCount = (info) =>
  elementCount(info.shape) * BigInt(ARRAYS[dtypeName(info.dtype)].BYTES_PER_ELEMENT);

/** The dtype's name, the shape and the elements of a `Tensor` that has `data`. */
export function decode(tensor) {
  const [dtype, binary] = [dtypeName(tensor.dtype), atob(tensor.data ?? "")];
  const bytes = new Uint8Array(binary.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = binary.charCodeAt(at);
  let values = new ARRAYS[dtype](bytes.buffer);
  if (dtype === "bool") values = values.map((byte) => byte !== 0);
  if (dtype === "float16") values = Float32Array.from(values, fromHalf);
  if (dtype === "bfloat16") values = new Float32Array(Uint32Array.from(values, (bits) => bits << 16).buffer);
  return { dtype, shape: (tensor.shape ?? []).map(Number), values };
}

/** A `Tensor` of these indices, in as few bytes as they allow. */
export function encodeIndices(indices, shape) {
  const areNarrow = indices.every((index) => index < 2 ** 31);
  const array = areNarrow ? Int32Array.from(indices) : BigInt64Array.from(indices, BigInt);
  return { dtype: areNarrow ? "DTYPE_INT32" : "DTYPE_INT64", shape, data: toBase64(array) };
}

function toBase64(array) {
  const [bytes, parts] = [new Uint8Array(array.buffer), []];
  for (let at = 0; at < bytes.length; at += 8192)
    parts.push(String.fromCharCode.apply(null, bytes.subarray(at, at + 8192)));
  return btoa(parts.join(""));
}

function fromHalf(bits) {
  const [sign, exponent, fraction] = [bits >> 15 ? -1 : 1, (bits >> 10) & 31, bits & 1023];
  if (exponent === 31) return fraction ? NaN : sign * Infinity;
  return sign * (exponent ? (1024 + fraction) * 2 ** (exponent - 25) : fraction * 2 ** -24);
}

/** An element as text. A float gets the fewest digits that still identify it within its dtype. */
export function show(value, dtype) {
  if (dtype === "bool") return String(Boolean(value));
  if (!isFloat(dtype)) return String(value);
  value = Number(value);
  if (Object.is(value, -0)) return "-0";
  if (!Number.isFinite(value) || Number.isSafeInteger(value) || !NARROW[dtype]) return String(value);
  const [bits, leastExponent] = NARROW[dtype];
  for (let digits = 1; ; digits++) {
    const short = Number(value.toPrecision(digits));
    const exponent = Math.floor(Math.log2(Math.min(Math.abs(short), Math.abs(value))));
    if (Math.abs(short - value) < 2 ** (Math.max(exponent, leastExponent) - bits)) return String(short);
  }
}

/** The least and the greatest finite element, and how many there are of each other kind. */
export function summarise(values) {
  const summary = { least: undefined, greatest: undefined, special: new Map() };
  for (const value of values) {
    if (typeof value === "number" && !Number.isFinite(value)) {
      summary.special.set(value, (summary.special.get(value) ?? 0) + 1);
    } else {
      if (!(summary.least <= value)) summary.least = value;
      if (!(summary.greatest >= value)) summary.greatest = value;
    }
  }
  return summary;
}

/** Where a finite element lies between the least and the greatest, from 0 to 1. */
export function fraction(value, { least, greatest }) {
  if (least === greatest) return 0.5;
  if (greatest - least === Infinity) return (value / 2 - least / 2) / (greatest / 2 - least / 2);
  return Number(value - least) / Number(greatest - least);
}
