"""One worker: a relay whose connections, settings and orders come from the dispatcher."""

import asyncio
import logging
import signal
import socket
from functools import partial

import uvloop

from llmproxy.app.certificate import Certificate, load_certificate
from llmproxy.app.tuning import tune_collector
from llmproxy.app.workers.channel import waiting_connections
from llmproxy.app.workers.link import Link
from llmproxy.app.workers.remote_dispatcher import RemoteDispatcher
from llmproxy.clock import RunningClock, measure_lag
from llmproxy.config.errors import ConfigError
from llmproxy.contract import Settings
from llmproxy.relay.server import Relay
from llmproxy.tasks import Tasks
from llmproxy.upstream import descriptors
from llmproxy.waiting import first_of

log = logging.getLogger("llmproxy.worker")


def main(link: int, channel: int) -> int:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Reloading is the dispatcher's job.
    tune_collector()
    sockets = [socket.socket(fileno=descriptor) for descriptor in (link, channel)]
    for each in sockets:
        each.set_inheritable(False)  # The link must end when this process does, whatever its children do.
        each.setblocking(False)
    return uvloop.run(_run(*sockets))


async def _run(link: socket.socket, channel: socket.socket) -> int:
    worker = Worker(channel)
    await worker.link.connect(link)
    logging.getLogger().addHandler(_LogForwarder(worker.link))
    # A service manager may signal every process, so only the dispatcher takes a second signal as "now".
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, worker.drain, number == signal.SIGTERM)
    try:
        await worker.serve()
    except ConfigError as error:
        log.error("A worker cannot start: %s", error)
        return 1
    finally:
        await worker.close()
    return 0


class Worker:
    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._loop = asyncio.get_running_loop()
        self.link = Link()
        self._clock = RunningClock()
        self._dispatcher = RemoteDispatcher(self.link)
        self._relay = Relay(self._clock)
        self._relay.resources.dispatcher = self._dispatcher
        self._certificate = Certificate()
        self._settings = asyncio.Queue[Settings]()  # Those whose certificate has not been loaded yet.
        self._drains = asyncio.Queue[bool]()  # Each says whether to give grace. Only the first counts.
        self._stop = asyncio.Event()
        self._tasks = Tasks()
        self.link.handlers = {
            "configure": self._configure,
            "answer": self._dispatcher.answer,
            "held": self._relay.held,
            "abort": self._relay.abort,
            "ping": partial(self.link.send, "pong"),
            "drain": self.drain,
            "stop": self._stop.set,
        }

    def drain(self, grace: bool) -> None:
        self._drains.put_nowait(grace)

    async def serve(self) -> None:
        self._tasks.keep_running(self._clock.tick_forever)
        self._tasks.keep_running(self._beat_forever)
        self._tasks.start(self._outlive_the_dispatcher())
        await first_of(self._take_connections(), self._drain_when_told(), self._stop.wait())

    async def close(self) -> None:
        self._loop.remove_reader(self._channel.fileno())
        await self._relay.close()
        await self._tasks.close()
        await asyncio.sleep(0)  # The last lines of the log are still on their way to the link.
        await self.link.close()

    def _configure(self, settings: Settings) -> None:
        self._relay.configure(settings)
        self._settings.put_nowait(settings)
        if settings.tls:  # New connections wait, so that none gets the old certificate after a reload.
            self._loop.remove_reader(self._channel.fileno())

    async def _take_connections(self) -> None:
        await self._load_certificate(await self._settings.get())
        self.link.send("started")
        while True:
            if self._settings.empty() and not self.link.lost.is_set():
                self._loop.add_reader(self._channel.fileno(), self._accept)
            try:
                await self._load_certificate(await self._settings.get())
            except ConfigError as error:
                log.error("A worker keeps its old certificate: %s", error)

    async def _load_certificate(self, settings: Settings) -> None:
        if settings.tls:
            self._certificate.use(await asyncio.to_thread(load_certificate, settings.tls))

    def _accept(self) -> None:
        for connection in waiting_connections(self._channel):
            if descriptors.allows(descriptors.Use.REQUEST, connection.fileno()):
                self._tasks.start(self._serve(connection))
            else:  # The listener would notice only after a TLS handshake, which may never come.
                descriptors.report_shortage("some new connections of clients are closed")
                connection.close()

    async def _serve(self, connection: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(
                self._relay.listener, connection, **self._certificate.listener_options
            )
        except OSError:  # The client has left, or its TLS handshake has failed.
            connection.close()

    async def _drain_when_told(self) -> None:
        grace = await self._drains.get()
        self.link.send("draining")
        await self._relay.drain(grace)

    async def _outlive_the_dispatcher(self) -> None:
        """The replies that are under way can end without it."""
        await self.link.lost.wait()
        self._loop.remove_reader(self._channel.fileno())
        self._dispatcher.give_up()
        self.drain(grace=False)

    async def _beat_forever(self) -> None:
        while True:
            lag = await measure_lag()
            if not self.link.is_backed_up:
                self.link.send("heartbeat", lag)


class _LogForwarder(logging.Handler):
    """Has the dispatcher write the worker's log, so that the lines of several processes stay whole."""

    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link = link
        self._loop = asyncio.get_running_loop()

    def emit(self, record: logging.LogRecord) -> None:
        trace = logging.Formatter().formatException(record.exc_info) if record.exc_info else None
        fields = {"levelno": record.levelno, "levelname": record.levelname, "exc_text": trace}
        if not (self._loop.is_closed() or self._link.is_backed_up):
            self._loop.call_soon_threadsafe(self._link.send, "say", {**fields, "msg": record.getMessage()})
