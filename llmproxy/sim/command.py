"""`llmproxy sim`. Every command builds this parser, so the server is imported only to run it."""

import argparse
import math
import sys
from dataclasses import fields

from llmproxy.sim.settings import SimSettings

_COUNTS = {
    "max_model_len": "longest prompt and reply together, in tokens",
    "kv_tokens": "size of the KV cache, in tokens",
    "max_num_seqs": "most requests that run at once",
    "ranks": "data-parallel ranks, each with its own cache and queue",
    "tokens_per_event": "tokens in each streamed event; more saves CPU",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="address to listen on (default: %(default)s)")
    add("--port", type=_port, default=8000, help="port to listen on (default: %(default)s)")
    add("--model", default=SimSettings.model, help="name of the model (default: %(default)s)")
    add("--lora", action="append", default=[], metavar="NAME", help="serve this adapter too; repeatable")
    add("--api-key", metavar="KEY", help="require this key on /v1 routes")
    add("--speed", type=_positive, default=1.0, help="1, the default, is about an 8B model on one H100")
    for name, meaning in _COUNTS.items():
        flag = "--" + name.replace("_", "-")
        default = getattr(SimSettings, name)
        add(flag, type=_count, default=default, metavar="N", help=f"{meaning} (default: %(default)s)")
    add(
        "--offload-tokens",
        type=_size,
        default=SimSettings.offload_tokens,
        metavar="N",
        help="size of a second prefix cache in the host's memory, in tokens (default: none)",
    )
    add(
        "--on-sigterm",
        choices=("abort", "kill"),
        default=SimSettings.on_sigterm,
        help="whether the engine aborts its requests or dies under them (default: %(default)s)",
    )
    add("--add-bos", action="store_true", help="put a special token before plain texts, as Llama does")
    add(
        "--enable-prompt-token-ids",
        action="store_true",
        help="let the ids in kv_transfer_params replace the messages",
    )
    add(
        "--ignore-prompt-token-ids",
        dest="enable_prompt_token_ids",
        action="store_false",
        help="ignore those ids, which is the default",
    )
    add("--enable-tokenizer-info-endpoint", action="store_true", help="serve /tokenizer_info")
    _add_event_arguments(parser)
    _add_transfer_arguments(parser)


def _add_event_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("KV events").add_argument
    add("--kv-events", action="store_true", help="publish KV events; needs the `events` extra")
    add(
        "--kv-events-form",
        choices=("map", "array"),
        default=SimSettings.kv_events_form,
        help="older servers send arrays, which have no session id (default: %(default)s)",
    )
    add("--kv-events-port", type=_port, default=0, metavar="PORT", help="rank 0's port (default: a free one)")
    add("--kv-replay-port", type=_port, default=0, metavar="PORT", help="the same, for replays")
    add(
        "--kv-replay-batches",
        type=_size,
        default=SimSettings.kv_replay_batches,
        metavar="N",
        help="batches kept for replay; 0 turns replay off (default: %(default)s)",
    )


def _add_transfer_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("splitting prefill from decode").add_argument
    add("--kv-connector", choices=("nixl", "mooncake", "sglang"), help="take part in split requests")
    add(
        "--kv-role",
        choices=("producer", "consumer", "both"),
        default=SimSettings.kv_role,
        help="a producer prefills and a consumer decodes (default: %(default)s)",
    )
    add("--kv-lease-seconds", type=_positive, metavar="S", help="how long blocks wait to be read")
    add("--transfer-port", type=_port, default=0, metavar="PORT", help="side channel and bootstrap port")
    add("--recompute-on-failure", action="store_true", help="prefill here when a transfer fails")
    add(
        "--location",
        default=SimSettings.location,
        metavar="REGION/ZONE/RACK/HOST",
        help="where the server is, which sets the time of a transfer",
    )


def run(args: argparse.Namespace) -> int:
    import uvloop

    from llmproxy.sim.server import serve_until_signal

    given = {field.name: getattr(args, field.name) for field in fields(SimSettings) if field.name in args}
    try:
        settings = SimSettings(**given, loras=tuple(args.lora))
    except ValueError as error:
        print(f"llmproxy sim: {error}", file=sys.stderr)
        return 2
    try:
        uvloop.run(serve_until_signal(settings, args.host, args.port))
    except ModuleNotFoundError as error:
        print(f"llmproxy sim: --kv-events needs the `events` extra: {error}", file=sys.stderr)
        return 1
    except OSError as error:
        print(f"llmproxy sim: cannot listen on {args.host}: {error.strerror}", file=sys.stderr)
        return 1
    return 0


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


def _size(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
