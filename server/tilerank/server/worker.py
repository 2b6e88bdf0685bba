"""One serving process: warm up, listen, follow changes of the model files, and stop on a signal."""

import asyncio
import logging
import signal
from collections.abc import Callable

import grpc
import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tilerank.core.errors import TilerankError
from tilerank.proto import wire
from tilerank.server import telemetry
from tilerank.server.options import Options
from tilerank.server.release import Release, stamps
from tilerank.server.service import Service

_RELOAD_POLL_S = 0.5
_GRPC_OPTIONS = {
    "grpc.max_receive_message_length": wire.MAX_REQUEST_BYTES,
    "grpc.max_concurrent_streams": 256,
    # Clients then look the service up again, and so find new replicas.
    "grpc.max_connection_age_ms": 300_000,
    "grpc.keepalive_time_ms": 60_000,
    "grpc.http2.min_ping_interval_without_data_ms": 500,
    "grpc.http2.max_ping_strikes": 0,
}


def run(options: Options, on_ready: Callable[[dict[str, object]], None]) -> None:
    uvloop.run(_serve(options, on_ready))


async def _serve(options: Options, on_ready: Callable[[dict[str, object]], None]) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    seen = stamps(options)
    service = Service(options, Release(options))  # The port opens only after its warm-up.
    status = health.aio.HealthServicer()
    await status.set(wire.SERVICE, health_pb2.HealthCheckResponse.SERVING)

    def listener(address: str, credentials: grpc.ServerCredentials | None) -> grpc.aio.Server:
        server = grpc.aio.server(options=[*_GRPC_OPTIONS.items(), ("grpc.so_reuseport", int(options.workers > 1))])
        health_pb2_grpc.add_HealthServicer_to_server(status, server)
        try:
            server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
        except RuntimeError as error:
            cause = "the port is taken" + (", or the TLS key and certificate are not valid" if credentials else "")
            raise TilerankError(f"can't listen on {address}: {cause}") from error
        return server

    servers = [listener(options.listen, options.credentials())]
    servers[0].add_generic_rpc_handlers([service.handler()])
    reflection.enable_server_reflection((wire.SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME), servers[0])
    if options.health_listen:
        servers.append(listener(options.health_listen, None))
    for server in servers:
        await server.start()
    on_ready(_described(service.release))

    reloading = asyncio.create_task(_follow_files(options, service, seen))
    await stop.wait()
    reloading.cancel()
    await status.enter_graceful_shutdown()
    await asyncio.gather(*(server.stop(options.grace_s) for server in servers))


async def _follow_files(options: Options, service: Service, seen: list[tuple[int, ...]]) -> None:
    while seen:
        await asyncio.sleep(_RELOAD_POLL_S)
        if (now := stamps(options)) != seen:
            seen = now
            try:
                service.release = await asyncio.to_thread(Release, options)
            except Exception as error:
                telemetry.RELOADS.labels("refused").inc()
                telemetry.event("reload refused", logging.ERROR, reason=str(error))
            else:
                telemetry.RELOADS.labels("loaded").inc()
                telemetry.event("reloaded", logging.INFO, **_described(service.release))


def _described(release: Release) -> dict[str, object]:
    return {"provider": release.provider, "models": {gpu: model.digest for gpu, model in release.models.items()}}
