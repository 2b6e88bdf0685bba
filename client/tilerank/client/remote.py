"""Ranks on a server. What it fails to answer, or answers doubtfully, the caller ranks for itself."""

import logging
import math
import os
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import grpc
import numpy as np
from google.protobuf.message import DecodeError

from tilerank.client.connection import Connection
from tilerank.core.configs import Config, launches
from tilerank.core.gpus import KNOWN_GPUS
from tilerank.core.model import ModelInfo
from tilerank.core.ranking import Query, Ranking
from tilerank.proto import wire
from tilerank.proto.v1 import ranker_pb2 as pb

log = logging.getLogger("tilerank")
_MESSAGES_A_STREAM = 8
_PROBLEMS_A_MESSAGE = 256
_SECONDS_A_PROBLEM = 0.0004
_SECONDS_A_CHOICE = 0.00002
_PROBE_EVERY_S = 0.5
# Calls take turns among replicas, so a list that one of them lacks goes whole for a while.
_CALLS_TO_TEACH_REPLICAS = 32


class Served(NamedTuple):
    """What a server ranks with: a digest for each GPU's model, and its table's."""

    models: dict[str, str]
    infos: dict[str, ModelInfo]
    table: str
    provider: str


class BadReply(Exception):
    pass


class _Link:
    """A channel, and what this process knows of the server behind it."""

    def __init__(self, connection: Connection) -> None:
        self.channel = connection.open(grpc)
        self.rank = self.channel.unary_unary(f"/{wire.SERVICE}/Rank")
        self.rank_stream = self.channel.stream_stream(f"/{wire.SERVICE}/RankStream")
        self.list_models = self.channel.unary_unary(f"/{wire.SERVICE}/ListModels")
        self.lists_sent: deque[bytes] = deque(maxlen=64)
        self.send_whole = 0
        self.down = False
        self.probe: Any = None
        self.probe_after = 0.0


class Remote:
    """After a failure nobody waits for the server again until it has answered a probe in the background."""

    def __init__(self, connection: Connection, timeout_s: float, *, quiet: bool = False) -> None:
        self._connection, self._timeout_s, self._quiet = connection, timeout_s, quiet
        self._metadata = connection.metadata
        self._links: dict[int, _Link] = {}  # By process id. A child never touches its parent's channel.
        self.last_failure = ""

    def served(self) -> Served | None:
        if not (link := self._live_link()):
            return None
        try:
            reply = pb.ListModelsResponse.FromString(link.list_models(b"", self._timeout_s, self._metadata))
            infos = {model.gpu: ModelInfo.from_json(model.info) for model in reply.models}
        except (grpc.RpcError, DecodeError, ValueError, KeyError, TypeError) as error:
            self._failed(link, error)
            return None
        return Served({model.gpu: model.digest for model in reply.models}, infos, reply.table, reply.provider)

    def rank(self, queries: Sequence[Query]) -> list[Ranking]:
        """Rankings for as many of the first `queries` as the server answered. They differ only in problem."""
        rankings: list[Ranking] = []
        if not queries or not (link := self._live_link()):
            return rankings
        size = min(_PROBLEMS_A_MESSAGE, wire.most_problems(len(queries[0].configs), queries[0].top_k))
        chunks = [queries[start : start + size] for start in range(0, len(queries), size)]
        try:
            # Each stream has its own deadline, so a server that hangs costs little however long the batch.
            for start in range(0, len(chunks), _MESSAGES_A_STREAM):
                rankings += self._exchange(link, chunks[start : start + _MESSAGES_A_STREAM])
        except (grpc.RpcError, DecodeError, BadReply) as error:
            self._failed(link, error)
        return rankings

    def close(self) -> None:
        if link := self._links.pop(os.getpid(), None):
            link.channel.close()

    def _exchange(self, link: _Link, chunks: Sequence[Sequence[Query]], *, resend: bool = False) -> list[Ranking]:
        _, configs, _, top_k = chunks[0][0]
        link.send_whole = _CALLS_TO_TEACH_REPLICAS if resend else max(link.send_whole - 1, 0)
        known = not link.send_whole and configs.digest in link.lists_sent.copy()
        messages = [request_bytes(chunk, by_digest=known or place > 0) for place, chunk in enumerate(chunks)]
        seconds_each = _SECONDS_A_PROBLEM + _SECONDS_A_CHOICE * min(top_k, len(configs))
        timeout_s = self._timeout_s + sum(map(len, chunks)) * seconds_each
        if len(messages) == 1:
            replies = [link.rank(messages[0], timeout_s, self._metadata)]
        else:
            replies = list(link.rank_stream(iter(messages), timeout_s, self._metadata))
        responses = [pb.RankResponse.FromString(reply) for reply in replies]
        if not resend and any(response.unknown_digest for response in responses):
            return self._exchange(link, chunks, resend=True)
        if [len(response.rankings) for response in responses] != [len(chunk) for chunk in chunks]:
            raise BadReply("it sent the wrong number of rankings")
        if not known:
            link.lists_sent.append(configs.digest)
        pairs = (
            pair for chunk, r in zip(chunks, responses, strict=True) for pair in zip(chunk, r.rankings, strict=True)
        )
        return [checked(query, message) for query, message in pairs]

    def _live_link(self) -> _Link | None:
        link = self._links.get(os.getpid()) or self._links.setdefault(os.getpid(), _Link(self._connection))
        probe = link.probe
        if link.down and time.monotonic() > link.probe_after and (probe is None or probe.done()):
            link.probe_after = time.monotonic() + _PROBE_EVERY_S
            # Unlike a real call it waits for the connection, so the first call after a return can succeed.
            link.probe = link.list_models.future(b"", 2.0, self._metadata, wait_for_ready=True)
            link.probe.add_done_callback(lambda done: setattr(link, "down", done.code() != grpc.StatusCode.OK))
        return None if link.down else link

    def _failed(self, link: _Link, error: Exception) -> None:
        code = error.code() if isinstance(error, grpc.RpcError) else None
        if code == grpc.StatusCode.NOT_FOUND:  # The server is well, and we may have a model that it lacks.
            return
        link.down, link.probe_after = True, time.monotonic() + _PROBE_EVERY_S
        level = logging.DEBUG if self.last_failure or self._quiet else logging.WARNING
        self.last_failure = reason = (
            f"{code.name}: {error.details()!r:.200}" if isinstance(error, grpc.RpcError) and code else repr(error)
        )
        log.log(level, "tilerank: ranking locally, since the server %s failed (%s)", self._connection.server, reason)


def request_bytes(queries: Sequence[Query], *, by_digest: bool) -> bytes:
    _, configs, trim, top_k = queries[0]
    listed = pb.ConfigList(digest=configs.digest) if by_digest else pb.ConfigList(packed=configs.packed)
    listed.width, listed.trim = configs.width, trim
    request = pb.RankRequest(top_k=min(top_k, len(configs)), configs=listed)
    wire.add_problems(request, [query.problem for query in queries])
    return request.SerializeToString()


def checked(query: Query, message: pb.Ranking) -> Ranking:
    problem, configs, trim, top_k = query
    ranking = wire.read_ranking(message)
    shared_bytes = KNOWN_GPUS[problem.gpu].shared_bytes if problem.gpu in KNOWN_GPUS else message.shared_bytes
    usable = configs.usable(problem, shared_bytes, trim=trim)
    times = dict(ranking.choices)
    expected = min(top_k, int(np.count_nonzero(usable))) + 1
    if None not in times or len(times) != len(ranking.choices) or not expected <= len(times) <= top_k + 1:
        raise BadReply("it sent the wrong number of choices")
    if not all(0 < ms < math.inf for ms in times.values()):
        raise BadReply("it sent a time that is not a positive number")
    if ranking.source != "table" and (ordered := list(times.values())) != sorted(ordered):
        raise BadReply("it sent choices out of order")
    for config in filter(None, times):
        place = configs.places.get(config)
        if (place is None or not usable[place]) and not (
            ranking.source == "table" and trim and _sound(config, query, shared_bytes)
        ):
            raise BadReply(f"it sent a config that was not offered or can't launch: {config!s:.80}")
    return ranking


def _sound(config: Config, query: Query, shared_bytes: int) -> bool:
    try:
        return launches(config, query.problem, shared_bytes)
    except ValueError:
        return False
