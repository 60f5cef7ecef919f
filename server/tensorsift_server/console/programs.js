// Runs programs that select from stored tensors.

import { call } from "./api.js";
import { decode } from "./elements.js";
import * as slices from "./slices.js";

export const sliceOp = (name, selection) => ({
  slice: { x: { stored: name }, subscripts: slices.subscripts(selection) },
});

/** The results of these ops, from one snapshot. */
export async function run(ops, inputs, signal) {
  const nodes = ops.map((op, at) => ({ op, outputs: [`result ${at}`] }));
  const reply = await call(
    "TensorService/Run",
    { nodes, inputs, outputs: nodes.map(({ outputs }) => ({ value: outputs[0] })) },
    signal,
  );
  return reply.outputs.map(decode);
}
