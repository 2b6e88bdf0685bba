"""Real servers in processes of their own, and fake ones that misbehave."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from tilerank.core.catalog import embedded
from tilerank.proto import wire
from tilerank.proto.v1 import ranker_pb2 as pb

TILERANK = [sys.executable, "-m", "tilerank.cli"]


def until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


class Server:
    def __init__(self, *arguments, listen="127.0.0.1:0"):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [*TILERANK, "serve", "--listen", listen, *map(str, arguments)], stderr=self._log
        )
        until(lambda: self.events("serving") or self.process.poll() is not None)
        assert self.events("serving"), self.log
        self.details = self.events("serving")[0]
        self.address = self.details["address"]

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def events(self, name):
        lines = (json.loads(line) for line in self.log.splitlines(keepends=True) if line.endswith("}\n"))
        return [line for line in lines if line["event"] == name]

    def kill(self):
        self.process.kill()
        self.process.wait()


@contextlib.contextmanager
def raw(address):
    """The unary call, for tests that write their own messages."""
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        call = channel.unary_unary(f"/{wire.SERVICE}/Rank", response_deserializer=pb.RankResponse.FromString)
        yield lambda request, **options: call(
            request if isinstance(request, bytes) else request.SerializeToString(), 10, **options
        )


@contextlib.contextmanager
def tampering(real_address, tamper, on_stream=lambda _: None):
    """A server that passes on a real one's responses after `tamper` has changed them."""
    with grpc.insecure_channel(real_address) as channel, raw(real_address) as rank:

        def unary(request, _):
            tamper(response := rank(request))
            return response.SerializeToString()

        def stream(requests, context):
            for request in requests:
                yield unary(request, context)
                on_stream(context)

        models = channel.unary_unary(f"/{wire.SERVICE}/ListModels")
        methods = {
            "Rank": grpc.unary_unary_rpc_method_handler(unary),
            "RankStream": grpc.stream_stream_rpc_method_handler(stream),
            "ListModels": grpc.unary_unary_rpc_method_handler(lambda request, _: models(request)),
        }
        fake = grpc.server(ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler(wire.SERVICE, methods)])
        port = fake.add_insecure_port("127.0.0.1:0")
        fake.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            fake.stop(0)


def model_variant(path, **changes):
    """The embedded model under another digest, with these fields of its description changed."""
    import onnx

    model = onnx.load(embedded()["h100"])
    entry = next(entry for entry in model.metadata_props if entry.key == "tilerank")
    entry.value = json.dumps(json.loads(entry.value) | {"trained_on": {"variant": path.name}} | changes)
    onnx.save(model, path)
    return path
