"""The report of `lockstep plan`, as lines of text."""

from collections.abc import Iterator
from typing import Any

from lockstep.workers.planning.fit import show_bytes

Report = dict[str, Any]


def describe_all(report: Report) -> Iterator[str]:
    for each in report["models"]:
        yield f"== {each['served_model_name']}, in {each['groups']} group{'s' * (each['groups'] > 1)}"
        yield from describe(each)
        yield ""
    if report["gpus"]:
        yield f"Together they take {report['gpus']} GPU{'s' * (report['gpus'] > 1)}."
    if any(each["device"] == "cpu" for each in report["models"]):
        yield "The free memory that is shown for a model on CPUs is its share."
    misfits = [each["served_model_name"] for each in report["models"] if not each["fits"]]
    yield f"These do not fit: {', '.join(misfits)}." if misfits else "They all fit."


def describe(report: Report) -> Iterator[str]:
    size, memory = len(report["ranks"]), show_bytes(report["memory_bytes"])
    stored = f", {report['quantization']}" if report["quantization"] else ""
    yield f"{report['model']}: {report['family']}, {report['parameters']:,} parameters{stored}"
    if report["cluster"]:
        yield from _describe_cluster(report["cluster"], memory)
    if report["device"] == "cuda":
        yield f"On {size} GPU{'s' * (size > 1)} of {memory}:"
    else:
        yield f"On this machine's CPUs, with {memory} free (--gpu-memory plans for GPUs):"
    yield from _table([_rank_row(rank, report) for rank in report["ranks"]])
    if report["concurrent_requests"]:
        loads = ", or ".join(
            f"{each['requests']:,} of {each['tokens']:,} tokens" for each in report["concurrent_requests"]
        )
        yield f"The KV cache holds {report['kv_tokens']:,} tokens. Requests at once: {loads}."
    if spares := report["spare_workers"]:
        subject = "A warm spare takes" if spares == 1 else f"{spares} warm spares take"
        yield f"{subject} about {show_bytes(report['spare_bytes'])} of host memory in each group."
    if slow := report["slow_operations"]:
        yield f"These operations have no kernel, and run more slowly in plain PyTorch: {', '.join(slow)}."
    yield from _verdict(report)


def _describe_cluster(cluster: Report, memory: str) -> Iterator[str]:
    nodes, gpus, best = cluster["nodes"], cluster["gpus_per_node"], cluster["layouts"][0]
    yield f"Layouts for {nodes:,} node{'s' * (nodes > 1)} of {gpus} GPU{'s' * (gpus > 1)} of {memory}, best first:"
    yield from _table([_layout_row(layout) for layout in cluster["layouts"]])
    if cluster["recommended"]:
        yield f"Recommended: {cluster['recommended']}"
        if crossing := best["network_bytes_per_token"]:
            yield f"For each token, {crossing:,} bytes of hidden states cross the network."
    else:
        yield f"None has room enough. The nearest is {best['flags']}"
    yield ""


def _layout_row(layout: Report) -> dict[str, str]:
    return {
        "-tp": str(layout["tensor_parallel_size"]),
        "-pp": str(layout["pipeline_parallel_size"]),
        "-ep": "yes" if layout["enable_expert_parallel"] else "no",
        "-dp": str(layout["data_parallel_size"]),
        "GPUs": f"{layout['gpus']:,}",
        "context": f"{layout['context']:,}" if layout["context"] > 1 else "no room",
        "KV tokens a group": f"{layout['kv_tokens']:,}",
        "network bytes a token": f"{layout['network_bytes_per_token']:,}",
        "exchanges a step": str(layout["network_exchanges_per_step"]),
    }


def _rank_row(rank: Report, report: Report) -> dict[str, str]:
    counts = {"rank": rank["rank"]}
    if report["pipeline_parallel_size"] > 1:
        counts |= {"stage": rank["stage"], "layers": report["stage_layers"][rank["stage"]]}
    counts |= {"heads": rank["heads"], "KV heads": rank["kv_heads"]}
    if report["enable_expert_parallel"]:
        counts["experts"] = rank["experts"]
    sizes = {"weights": rank["weight_bytes"], "working": rank["working_bytes"], "KV cache": rank["kv_bytes"]}
    return {name: str(count) for name, count in counts.items()} | {name: show_bytes(sizes[name]) for name in sizes}


def _table(entries: list[dict[str, str]]) -> Iterator[str]:
    rows = [list(entries[0]), *(list(entry.values()) for entry in entries)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield ""
    yield from ("  ".join(map(str.rjust, row, widths)) for row in rows)
    yield ""


def _verdict(report: Report) -> Iterator[str]:
    context, whole, remedies = report["context"], report["max_model_len"], report["remedies"]
    if not report["fits"]:
        yield f"It does not fit: {report['reason']}."
        yield "To make it fit, use one of:" if remedies else "No flag would make it fit here: it needs more memory."
    elif context < whole:
        yield f"It fits, with a context of {context:,} tokens of the model's {whole:,}."
        if remedies:
            yield "To fit the whole context, use one of:"
    else:
        yield f"It fits, with the whole context of {whole:,} tokens."
    for remedy in remedies:
        notes = [f"a context of {remedy['context']:,}"] * (remedy["context"] not in (whole, context))
        if (cluster := report["cluster"]) and remedy["ranks"] > cluster["nodes"] * cluster["gpus_per_node"]:
            notes.append(f"needs {remedy['ranks']} GPUs")
        yield f"  {remedy['flags']}" + (f"  ({'; '.join(notes)})" if notes else "")
