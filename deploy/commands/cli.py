"""The `lockstep` command. Each subcommand imports its code after the flags pass, so that a mistake shows at once."""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

from pydantic import TypeAdapter

from lockstep.cluster.version import installed_version
from lockstep.deploy.commands.bench.flags import add_bench_flags
from lockstep.deploy.commands.flag_types import count, seconds
from lockstep.deploy.commands.settings_flags import add_settings, models_from, settings_from, take_keys
from lockstep.deploy.config.log_setup import begin_logging, report_failure
from lockstep.deploy.config.setting_types import Count
from lockstep.deploy.config.settings import Settings, flag_of
from lockstep.deploy.errors import ServeError, SettingsError
from lockstep.workers.errors import ModelError

Flags = dict[str, Any]


def main(arguments: Sequence[str] | None = None) -> int:
    begin_logging({})
    try:
        command, flags = _parse(sys.argv[1:] if arguments is None else arguments)
        return command(flags)
    except (SettingsError, ModelError) as error:
        report_failure(error)
        return 2
    except ServeError as error:
        report_failure(error)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # As after `| head`. Python would complain when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def parse_settings(arguments: Sequence[str]) -> Settings:
    """Return the settings of a `serve` command line."""
    return settings_from(_parse(arguments)[1])


def parse_models(arguments: Sequence[str]) -> list[Settings]:
    return models_from(_parse(arguments)[1])


def _serve(flags: Flags) -> int:
    models = models_from(flags)
    from lockstep.deploy.commands.serve import serve

    serve(models)
    return 0


def _batch(flags: Flags) -> int:
    from lockstep.deploy.commands.batch.run import BatchOptions, Remote, run_batch
    from lockstep.deploy.commands.clients.server import find_server

    options = BatchOptions(**{field.name: flags.pop(field.name) for field in fields(BatchOptions)})
    if (url := flags.pop("url")) is None:
        return run_batch(options, models_from(flags))
    model, keys = flags.pop("model", None), flags.pop("api_key", [None])
    if flags:
        names = ", ".join(map(flag_of, flags))
        raise SettingsError(f"{names} cannot change the running server at --url: leave out one or the other")
    if len(keys) > 1:
        raise SettingsError(f"--api-key has {len(keys)} values, but --url takes one: put MODEL before it")
    return run_batch(options, Remote(find_server(url, keys[0]), model))


def _plan(flags: Flags) -> int:
    gpu_bytes, as_json = flags.pop("gpu_memory"), flags.pop("json")
    nodes, gpus_per_node = flags.pop("nodes"), flags.pop("gpus_per_node")
    if nodes and not gpus_per_node:
        raise SettingsError("--nodes needs --gpus-per-node")
    models = models_from(flags)
    from lockstep.deploy.commands.plan import plan
    from lockstep.workers.planning.layouts import ClusterShape

    plan(models, gpu_bytes, ClusterShape(nodes or 1, gpus_per_node) if gpus_per_node else None, as_json=as_json)
    return 0


def _tune(flags: Flags) -> int:
    only = flags.pop("only")
    settings = settings_from(flags)
    from lockstep.deploy.commands.tune import tune

    tune(settings, only)
    return 0


def _bench(flags: Flags) -> int:
    from lockstep.deploy.commands.bench.run import bench

    bench(argparse.Namespace(**flags))
    return 0


def _status(flags: Flags) -> int:
    from lockstep.deploy.commands.clients.server import find_server
    from lockstep.deploy.commands.clients.status import status

    return status(find_server(flags["url"], flags["api_key"]), watch=flags["watch"], interval_s=flags["interval"])


def _chat(flags: Flags) -> int:
    from lockstep.deploy.commands.clients.chat import ChatOptions, chat
    from lockstep.deploy.commands.clients.server import find_server

    server = find_server(flags.pop("url"), flags.pop("api_key"))
    return chat(server, ChatOptions(**flags))


def _parse(arguments: Sequence[str]) -> tuple[Callable[[Flags], int], Flags]:
    parser = argparse.ArgumentParser(prog="lockstep", description="A tensor-parallel LLM server on Ray.")
    parser.add_argument("-v", "--version", action="version", version=installed_version())
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    keys: Flags = {}
    for name, text, command, adders in (
        ("serve", "serve a model", _serve, [add_settings]),
        ("batch", "answer a file of requests in OpenAI's Batch format", _batch, [_add_batch_flags, add_settings]),
        ("plan", "show what each rank would hold, and whether it fits", _plan, [_add_plan_flags, add_settings]),
        (
            "tune",
            "find the fastest kernels for a model on this machine's GPUs",
            _tune,
            [_add_tune_flags, add_settings],
        ),
        ("bench", "measure the throughput and latency of any OpenAI-compatible server", _bench, [add_bench_flags]),
        ("status", "show a server's groups, ranks, speed and incidents", _status, [_add_server, _add_status_flags]),
        ("chat", "talk to a server's model", _chat, [_add_server, _add_chat_flags]),
    ):
        subparser = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        subparser.set_defaults(command=command)
        if name in arguments[:1]:
            for add in adders:
                add(subparser)
            if add_settings in adders:
                arguments, keys = take_keys(arguments)
    flags = vars(parser.parse_args([_with_dashes(argument) for argument in arguments])) | keys
    if (model := flags.pop("MODEL", None)) is not None:
        flags["model"] = model
    return flags.pop("command"), flags


def _add_batch_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-i", "--input-file", required=True, metavar="IN", help="A path or URL of requests, one on each line.")
    text = "A path or URL for the replies. If it has some, resume."
    add("-o", "--output-file", required=True, metavar="OUT", help=text)
    add("--url", help="Use this running server instead of loading MODEL.")
    text = "Requests in flight. [128 with --url, else twice --max-num-seqs for each group]"
    add("--concurrency", type=count, metavar="N", help=text)
    add("--priority", type=int, default=100, metavar="N", help="For lines that set none. Lower runs first. [100]")
    add("--retry-failed", action="store_true", help="Remove the output's error rows, and run their lines again.")
    text = "Seconds to keep trying while the server or the output's store is away. [600]"
    add("--retry-timeout", type=seconds, default=600.0, metavar="S", help=text)
    text = "Seconds to wait for one reply from --url before asking again. [3600]"
    add("--request-timeout", type=seconds, default=3600.0, metavar="S", help=text)


def _add_plan_flags(parser: argparse.ArgumentParser) -> None:
    text = "The memory of each GPU, such as 24GiB. The default is this machine's GPUs, or else its host."
    parser.add_argument("--gpu-memory", type=_memory, metavar="SIZE", help=text)
    text = "Recommend a layout for nodes of this many GPUs. Sizes that other flags give are kept."
    parser.add_argument("--gpus-per-node", type=count, metavar="N", help=text)
    parser.add_argument("--nodes", type=count, metavar="N", help="How many such nodes there are. [1]")
    parser.add_argument("--json", action="store_true", help="Print the plan as JSON.")


def _add_tune_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", action="append", metavar="CHOICE", help="Try this choice alone. It may be repeated.")


def _add_server(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="The server. [%(default)s]")
    parser.add_argument("--api-key", metavar="KEY", help="Also read from LOCKSTEP_API_KEY or VLLM_API_KEY.")


def _add_status_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--watch", action="store_true", help="Keep showing it until Ctrl-C.")
    parser.add_argument("--interval", type=seconds, default=1.0, metavar="S", help="Seconds between readings. [1]")


def _add_chat_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", "--model-name", metavar="NAME", help="The default is the server's first.")
    add("--system-prompt", metavar="TEXT", help="Opens the conversation.")
    add("--max-tokens", type=count, metavar="N", help="The longest reply. The default is all that fits.")
    add("--temperature", type=float, metavar="X", help="The default is the server's.")
    add("-q", "--quick", metavar="MESSAGE", help="Send this one message, print the reply and exit.")


def _memory(text: str) -> int:
    try:
        size: int = TypeAdapter(Count).validate_python(text)
    except (ValueError, OverflowError):
        size = 0
    if size < 2**20:  # A bare 24 would be bytes.
        raise argparse.ArgumentTypeError(f"it must be a size with a unit, such as 24GiB, not {text!r}")
    return size


def _with_dashes(argument: str) -> str:
    """vLLM also takes --max_model_len."""
    flag, equals, value = argument.partition("=")
    return flag.replace("_", "-") + equals + value if flag.startswith("--") else argument
