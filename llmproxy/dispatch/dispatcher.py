"""The dispatcher: what it decides by, and which relays it serves."""

import asyncio
from copy import copy

from llmproxy.config.schema import Auth
from llmproxy.contract import Settings, ToRelay
from llmproxy.dispatch.keyring import Keyring
from llmproxy.dispatch.resolve import Resolver
from llmproxy.dispatch.routing import Routing
from llmproxy.dispatch.services import Services
from llmproxy.tenants.reservation import RATE_LIMIT_HEADERS


class Dispatcher:
    resolver: Resolver  # `route_by` sets it, before any relay is added.

    def __init__(self, services: Services) -> None:
        self.services = services
        self.keyring = Keyring()
        self.ready = asyncio.Event()  # Discovery and the first poll were tried.
        self.is_draining = False
        self._relays: list[ToRelay] = []

    def add_relay(self, relay: ToRelay) -> None:
        self._relays.append(relay)
        relay.configure(self._settings())

    def remove_relay(self, relay: ToRelay) -> None:
        self._relays.remove(relay)

    def admit_by(self, auth: Auth, closed_because: str) -> None:
        """Puts these keys in the place of those that the routing's config has."""
        routing = copy(self.resolver.routing)
        routing.config = routing.config.model_copy(update={"auth": auth})
        self.resolver = Resolver(routing, self.services.sessions)
        self.keyring.configure(auth, closed_because)
        self.services.accounts.configure(auth)
        settings = self._settings()
        for relay in self._relays:
            relay.configure(settings)

    def route_by(self, routing: Routing) -> None:
        """Call `admit_by` next, which also tells the relays."""
        self.resolver = Resolver(routing, self.services.sessions)

    async def catch_up(self) -> None:
        """Returns when every relay has all that it was told, and we have all that it has told us."""
        if self.services.catch_up:
            await self.services.catch_up()

    async def close(self) -> None:
        await self.services.background.close()

    def _settings(self) -> Settings:
        routing = self.resolver.routing
        config = routing.config
        own_headers = [config.sessions.header.lower()]
        if any(key.has_budget for key in config.auth.keys):
            own_headers += RATE_LIMIT_HEADERS
        return Settings(
            key_names=self.keyring.names(),
            limits=config.limits,
            timeouts=config.timeouts,
            tls=config.tls,
            cors_origins=config.cors.origins,
            exposed_headers=(config.sessions.header, *RATE_LIMIT_HEADERS),
            own_headers=frozenset(name.encode() for name in own_headers),
            exposes_metrics=config.expose.metrics,
            is_traced=config.tracing is not None,
            keeps_responses=config.responses.store,
            pools={name: destination.settings for name, destination in routing.destinations.items()},
        )
