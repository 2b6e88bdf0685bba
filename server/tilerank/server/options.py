"""A server's settings, checked once at start-up."""

from dataclasses import dataclass, field

import grpc

from tilerank.core.errors import InvalidInput
from tilerank.proto import transport


@dataclass(frozen=True)
class Options:
    listen: str = "127.0.0.1:50051"
    models: tuple[str, ...] = ()
    table: str | None = None
    provider: str = "auto"
    workers: int = 1
    cache_mb: int = 64
    max_queue: int = 4096
    max_streams: int = 1024
    batch_wait_ms: float = 1.0
    grace_s: float = 5.0
    health_listen: str | None = None
    metrics_listen: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None
    tls_client_ca: str | None = None
    token: str | None = field(default=None, repr=False)
    allow_unauthenticated: bool = False

    def __post_init__(self) -> None:
        host, _ = transport.split_address(self.listen)
        if bool(self.tls_cert) != bool(self.tls_key) or (self.tls_client_ca and not self.tls_cert):
            raise InvalidInput("TLS needs both --tls-cert and --tls-key, and --tls-client-ca needs TLS")
        if self.token is not None:
            transport.bearer(self.token)
        if transport.is_loopback(host):
            return
        if self.token and not self.tls_cert:
            raise InvalidInput(f"a token would reach {self.listen} in clear: add --tls-cert and --tls-key")
        if not (self.token or self.tls_client_ca or self.allow_unauthenticated):
            raise InvalidInput(
                f"{self.listen} is beyond loopback: require a token (--token-file) or client certificates "
                "(--tls-client-ca), or pass --allow-unauthenticated"
            )

    def credentials(self) -> grpc.ServerCredentials | None:
        key, cert, client_ca = map(transport.read_secret, (self.tls_key, self.tls_cert, self.tls_client_ca))
        if key is None or cert is None:
            return None
        return grpc.ssl_server_credentials([(key, cert)], client_ca, require_client_auth=client_ca is not None)
