"""`topk` as a KServe model, in KServe's own environment, since it pins an older protobuf.

With no argument it serves on loopback and prints its port. Given a port it is KServe's client: for each
line "ROWS COLUMNS K CALLS" it prints the median seconds of a call.
"""

import asyncio
import statistics
import sys
import time

import grpc
import kserve
import numpy as np
from kserve.protocol.dataplane import DataPlane
from kserve.protocol.grpc import grpc_predict_v2_pb2_grpc, interceptors, servicer
from kserve.protocol.model_repository_extension import ModelRepositoryExtension

LIMITS = [("grpc.max_send_message_length", -1), ("grpc.max_receive_message_length", -1)]


class TopK(kserve.Model):
    async def predict(self, request, headers=None):
        x, k = request.inputs[0].as_numpy(), int(request.id)
        at = np.argpartition(x, -k)[:, -k:]
        at = np.take_along_axis(at, np.argsort(-np.take_along_axis(x, at, 1)), 1)
        outputs = []
        for name, kind, array in (("values", "FP32", np.take_along_axis(x, at, 1)), ("indices", "INT64", at)):
            outputs.append(kserve.InferOutput(name, list(array.shape), kind))
            outputs[-1].set_data_from_numpy(array)
        return kserve.InferResponse(request.id, self.name, outputs, use_binary_outputs=True)


async def serve():
    """KServe's own server would listen on every interface. Its log line for each call is left out."""
    model, models = TopK("topk"), kserve.ModelRepository()
    model.ready = True
    models.update(model)
    server = grpc.aio.server(interceptors=[interceptors.ExceptionToStatusInterceptor()], options=LIMITS)
    inference = servicer.InferenceServicer(DataPlane(models), ModelRepositoryExtension(models))
    grpc_predict_v2_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(inference, server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(port, flush=True)
    await server.wait_for_termination()


async def time_calls(port):
    client = kserve.InferenceGRPCClient(f"127.0.0.1:{port}", channel_args=list(LIMITS))
    for line in sys.stdin:
        rows, columns, k, calls = map(int, line.split())
        x, seconds = np.random.default_rng(0).standard_normal((rows, columns), np.float32), []
        for _ in range(calls):
            began = time.perf_counter()
            tensor = kserve.InferInput("x", list(x.shape), "FP32")
            tensor.set_data_from_numpy(x)
            reply = await client.infer(kserve.InferRequest("topk", [tensor], request_id=str(k)))
            values, _ = (output.as_numpy() for output in reply.outputs)
            seconds.append(time.perf_counter() - began)
        np.testing.assert_array_equal(values[:, 0], x.max(1))
        print(statistics.median(seconds), flush=True)


if __name__ == "__main__":
    asyncio.run(time_calls(sys.argv[1]) if sys.argv[1:] else serve())
