// Searches a keyed table. Then uploads tensors, runs a program on them, and reads a typed error.
//   npm ci && node search.js [HOST:PORT]
import { Readable } from "node:stream";
import { finished } from "node:stream/promises";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";

import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";
import googleProtos from "google-proto-files";

const [ROWS, COLUMNS] = [100_000, 4];
const CHUNK_BYTES = 1 << 20;
const [TABLE, YEAR] = ["node/table", "node/year"];

const schema = protoLoader.loadSync(
  ["tensorsift/v1/service.proto", "tensorsift/v1/table.proto", "google/rpc/status.proto", "google/rpc/error_details.proto"],
  {
    includeDirs: [fileURLToPath(new URL("../../protos", import.meta.url)), googleProtos.getProtoPath("..")],
    longs: Number, // Exact up to 2 ** 53, which is enough for indices.
  },
);
const { TableService, TensorService } = grpc.loadPackageDefinition(schema).tensorsift.v1;
const [tables, client] = [TableService, TensorService].map(
  (Service) => new Service(process.argv[2] ?? "127.0.0.1:50051", grpc.credentials.createInsecure()),
);
const call = (method, request, service = client) => promisify(service[method]).call(service, request);

/** Keeps three documents by id, and prints those with a tag, nearest first. */
async function searchDocuments(query, tag) {
  const table = `node/docs-${process.pid}`;
  const columns = [
    { name: "id", strings: ["tea", "coffee", "cake"] },
    { name: "vec", tensor: { dtype: "DTYPE_FLOAT32", shape: [3, 2], floats: [1, 0, 3, 4, 0, 1] } },
    { name: "tags", strings: ["drink", "drink", "hot", "food"], lengths: [1, 2, 1] },
  ];
  await call("CreateTable", { table, key: "id", columns }, tables);
  const filter = { where: "tag in tags", params: { tag: { stringValue: tag } } };
  const hits = await call("SearchRows", { table, query: { floats: query }, ...filter, readable: true }, tables);
  hits.columns[0].strings.forEach((id, i) => console.log(`${id} scores ${hits.scores.floats[i].toFixed(1)}`));
  await call("DropTable", { table }, tables);
}

/** Stores a typed array for an hour. A stream carries a tensor of any size. */
async function upload(name, declared, numbers) {
  function* messages() {
    const inputs = [{ name: "x", tensor: declared, streamed: true }];
    yield { header: { inputs, writes: [{ name, value: { value: "x" }, ttl: { seconds: 3600 } }] } };
    const bytes = Buffer.from(numbers.buffer, numbers.byteOffset, numbers.byteLength);
    for (let start = 0; start < bytes.length; start += CHUNK_BYTES) {
      yield { chunk: { tensor: 0, data: bytes.subarray(start, start + CHUNK_BYTES) } };
    }
  }
  await finished(Readable.from(messages()).pipe(client.RunStream()).resume());
}

/** Prints the three rows nearest to the query, among those from 2020 on. */
async function search(query) {
  const compare = { x: { stored: YEAR }, y: { tensor: { ints: [2020] } }, relation: "RELATION_GREATER_EQUAL" };
  const score = { table: { stored: TABLE }, queries: { value: "query" }, metric: "METRIC_L2" };
  const topk = { x: { value: "scores" }, k: 3, smallest: true, mask: { value: "recent" } };
  const reply = await call("Run", {
    inputs: [{ name: "query", tensor: { shape: [COLUMNS], floats: query } }],
    nodes: [
      { op: { compare }, outputs: ["recent"] },
      { op: { score }, outputs: ["scores"] },
      { op: { topk }, outputs: ["distances", "rows"] },
    ],
    outputs: [{ value: "distances" }, { value: "rows" }],
    readable: true,
  });
  const [distances, rows] = reply.outputs;
  rows.ints.forEach((row, i) => console.log(`row ${row} at ${distances.floats[i]}`));
}

/** The stable name of an error's cause, or undefined if the error is gRPC's own. */
function reason(error) {
  const [status] = error.metadata.get("grpc-status-details-bin");
  const details = status ? schema["google.rpc.Status"].deserialize(status).details : [];
  const info = details.find((detail) => detail.type_url.endsWith("/google.rpc.ErrorInfo"));
  return info && schema["google.rpc.ErrorInfo"].deserialize(info.value).reason;
}

await searchDocuments([0, 1], "drink");

const vectors = Float32Array.from({ length: ROWS * COLUMNS }, (_, i) => (i % COLUMNS ? 0 : i / COLUMNS));
const years = Int32Array.from({ length: ROWS }, (_, row) => 2000 + (row % 25));
await upload(TABLE, { dtype: "DTYPE_FLOAT32", shape: [ROWS, COLUMNS] }, vectors);
await upload(YEAR, { dtype: "DTYPE_INT32", shape: [ROWS] }, years);
await search([90_000.25, 0, 0, 0]);

try {
  await call("Apply", { op: { gather: { x: { stored: TABLE }, indices: { tensor: { ints: [ROWS] } } } } });
} catch (error) {
  console.log(`${grpc.status[error.code]} ${reason(error)}: ${error.details}`);
}
client.close();
tables.close();
