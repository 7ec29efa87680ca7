"""Serves the requests that name a response which the gateway keeps, before any engine is involved."""

import orjson

from llmproxy.contract import Lookup, Purpose, Refuse
from llmproxy.protocol.errors import Refused
from llmproxy.protocol.input_items import list_input_items
from llmproxy.protocol.rewrite import edit_members
from llmproxy.protocol.routes import Route
from llmproxy.protocol.turns import History, expand, read_wishes
from llmproxy.relay.downstream import Downstream
from llmproxy.relay.intake import Body
from llmproxy.relay.resources import Resources
from llmproxy.relay.turn import OpenTurn


async def open_turn(resources: Resources, client: Downstream, route: Route, body: Body) -> OpenTurn | None:
    """Puts its history into the body. Gives None if the reply is to pass as it comes."""
    parsers, key_name = resources.parsers, body.key_name
    wishes = await parsers.run(key_name, read_wishes, body.data)
    # Only an engine can run a response without its client, so that engine also keeps it.
    is_ours = route.creates_response and not wishes.is_background
    data = body.data
    if is_ours and wishes.stores:
        data = await parsers.run(key_name, edit_members, data, {"store": False})
    if wishes.previous or wishes.references:
        lookup = Lookup(Purpose.CONTINUE, wishes.previous, wishes.references)
        async with resources.lookups.take(key_name):
            if not isinstance(history := await _look_up(resources, client, lookup), History):
                return None
            data = await parsers.run(key_name, expand, data, history, resources.intake.largest)
    if data is not body.data:
        body.replace(data)
    return OpenTurn(resources, body, wishes) if is_ours and (wishes.stores or wishes.previous) else None


async def answer_from_storage(resources: Resources, client: Downstream, route: Route, key_name: str) -> bool:
    """Retrieves, deletes or lists the input of a response. Gives False if an engine has it."""
    response_id, action = (
        route.stored_response,
        route.path.removeprefix(f"/v1/responses/{route.stored_response}"),
    )
    purpose = Purpose.CONTINUE if action == "/input_items" else Purpose.RETRIEVE
    async with resources.lookups.take(key_name):
        found = await _look_up(
            resources, client, Lookup(Purpose.DELETE if client.method == "DELETE" else purpose, response_id)
        )
        if found is None:
            return False
        if isinstance(found, History):
            items = found.items[: found.input_size]
            page = await resources.parsers.run(key_name, list_input_items, items, client.query[1:])
        elif client.method == "DELETE":
            page = orjson.dumps({"id": response_id, "object": "response", "deleted": True})
        elif action == "/cancel" or "stream=true" in client.query[1:].lower().split("&"):
            raise Refused(
                400, "not_in_background", "Only a background response can be cancelled or streamed again."
            )
        else:
            page = found
    client.connection.is_relaying = False  # The listener bounds the pages that clients leave unread.
    client.send(200, "application/json", page)
    return True


async def _look_up(resources: Resources, client: Downstream, lookup: Lookup) -> History | bytes | None:
    found = await resources.dispatcher.look_up(client.headers, lookup)
    if isinstance(found, Refuse):
        raise found.error()
    return found
