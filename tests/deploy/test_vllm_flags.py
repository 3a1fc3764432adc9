"""A command line, a YAML file or the builder's arguments, as they were written for vLLM."""

import importlib.metadata
import os
import shlex

import pytest
import yaml

from lockstep.deploy.commands.cli import main, parse_settings
from lockstep.deploy.config.settings import Settings, field_of, flag_of, make_settings
from lockstep.deploy.config.vllm_flags import IGNORING, KINDS, REFUSING, without_vllm_flags
from lockstep.deploy.config.vllm_tables import OPPOSITES, RENAMED, SHORT
from lockstep.deploy.errors import SettingsError

YARN = {"rope_type": "yarn", "factor": 4.0}
FILE = """
model: m
no-enable-prefix-caching: true
no-allow-credentials: false
enable-log-requests: false
pipeline-parallel-size: 1
enable-lora: false
max-model-len: -1
compilation-config: '{"mode": 3}'
structured-outputs-config: {backend: xgrammar, reasoning_parser: qwen3}
default-chat-template-kwargs: {enable_thinking: false, date_string: "2024-01-02"}
hf-overrides.rope_scaling.factor: 4.0
"""


def parse(line):
    return parse_settings(["serve", *shlex.split(line)])


def from_values(values):
    return make_settings(without_vllm_flags({field_of(name): value for name, value in values.items()}))


@pytest.fixture
def warnings(monkeypatch):
    """The server's logger does not pass its records on to pytest."""
    lines = []
    monkeypatch.setattr(
        "lockstep.deploy.config.vllm_flags.logger.warning", lambda text, *values: lines.append(text % values)
    )
    return lines


@pytest.mark.parametrize(
    ("flags", "values"),
    [
        (
            "--tensor-parallel 2 -asc=3 --max_num_seqs=4",
            {"tensor_parallel_size": 2, "api_server_count": 3, "max_num_seqs": 4},
        ),
        (
            "--kv-cache-memory 2G --device-memory-utilization 0.5",
            {"kv_cache_memory_bytes": 2**31, "gpu_memory_utilization": 0.5},
        ),
        ("--max-model-len 32k --dtype half", {"max_model_len": 32_000, "dtype": "float16"}),
        ("--kv-cache-dtype fp8_e4m3 --log-level DEBUG", {"kv_cache_dtype": "fp8", "log_level": "debug"}),
        ("--no-enable-log-requests", {"disable_log_requests": True}),
        ("--enable-prefix-caching=False --enforce-eager true", {"enable_prefix_caching": False, "enforce_eager": True}),
        (
            """--rope-scaling '{"rope_type": "yarn", "factor": 4.0}' --rope-theta 1e6""",
            {"hf_overrides": {"rope_scaling": YARN, "rope_theta": 1e6}},
        ),
        (
            """--hf_overrides.rope_scaling.factor=4.0 --hf-overrides '{"rope_scaling": {"rope_type": "yarn"}}'""",
            {"hf_overrides": {"rope_scaling": YARN}},
        ),
        (
            "--hf-overrides.max_position_embeddings 8K --hf-overrides.a-b+ x --hf-overrides.a-b+=y,z",
            {"hf_overrides": {"max_position_embeddings": 8192, "a-b": ["x", "y", "z"]}},
        ),
        (
            "--default-chat-template-kwargs.enable_thinking False",
            {"default_chat_template_kwargs": {"enable_thinking": False}},
        ),
        ("-sc.method ngram --spec-tokens 3", {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}),
        (
            "--speculative-model [ngram] --ngram-prompt-lookup-max 4",
            {"speculative_config": {"method": "ngram", "prompt_lookup_max": 4}},
        ),
        ("""--structured-outputs-config '{"reasoning_parser": "qwen3"}'""", {"reasoning_parser": "qwen3"}),
    ],
)
def test_vllms_spellings_give_the_settings(flags, values, warnings):
    assert parse(f"m {flags}").model_dump() == Settings(model="m", **values).model_dump()
    assert warnings == []


@pytest.mark.parametrize(
    "flags",
    [
        "-pp 1 -n 1 --node-rank 0 --cpu-offload-gb 0.0 --max-logprobs 20 --task generate --convert none",
        "--kv-transfer-config '{ }' --middleware [] --tool-parser-plugin '' --kv-offloading-size None",
        "--speculative-config {} --hf-overrides {} --reasoning-parser '' --max-num-batched-tokens None --hf-token",
        "--structured-outputs-config.disable_any_whitespace false --enable-log-requests",
        "--tokenizer None --tokenizer-revision None --chat-template None --otlp-traces-endpoint None",
        "--max-model-len auto",
        "--max-model-len -1",
    ],
)
def test_a_value_that_asks_for_nothing_is_accepted_in_silence(flags, warnings):
    assert parse(f"m {flags}").model_dump() == parse("m").model_dump()
    assert warnings == []


def test_every_switch_has_a_no_form_that_is_accepted():
    switches = [name for name, kind in KINDS.items() if kind == "switch" and name not in map(field_of, OPPOSITES)]
    settings = parse(" ".join(["m", *(flag_of(f"no_{name}") for name in switches)]))
    assert len(switches) > 100 and not any(getattr(settings, name, False) for name in switches)


def test_all_that_is_ignored_is_named_in_one_line_and_changes_no_setting(warnings):
    flags = "-O3 -cc.mode=3 --media-io-kwargs.video.fps 2 --load-format mistral --no-async-scheduling"
    assert parse(f"--enable-eplb m --cuda-graph-sizes 1 2 {flags}").model_dump() == parse("m").model_dump()
    (line,) = warnings
    for name in (
        "--optimization-level",
        "--compilation-config.mode",
        "--load-format mistral (",
        "--async-scheduling (",
    ):
        assert name in line


@pytest.mark.parametrize(
    "flags",
    [
        "-pcp 2",
        "--lora-target-modules q_proj",
        "--device-ids 0",
        "--max-logprobs 0",
        "--kv-cache-dtype fp8_e5m2",
        "--tokenizer-mode custom",
        "--task embed",
        "--logprobs-mode processed_logprobs",
        "--ssl-cert-reqs 2",
        "--ssl-ca-certs ca.pem",
        "--middleware company.require_login",
        "--uds /run/model.sock",
        "-ac.use_non_causal true",
        """--structured-outputs-config '{"backend": "xgrammar", "disable_any_whitespace": true}'""",
    ],
)
def test_what_bears_on_security_or_output_is_refused_with_a_reason(flags):
    with pytest.raises(SettingsError, match=r"^--[\w. -]+ cannot be used: \S"):
        parse(f"m {flags}")


def test_one_error_names_every_refused_flag():
    with pytest.raises(
        SettingsError,
        match=r"--prefill-context-parallel-size cannot .*; --enable-prompt-adapter, --prompt-adapters cannot",
    ):
        parse("m -pcp 2 --enable-prompt-adapter --prompt-adapters a=b c=d")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--hf-overrides.rope_theta", "needs a value"),
        ("--hf-overrides.rope_theta --enforce-eager", "needs a value"),
        ("--hf-overrides '{a: 1}' --rope-theta 5", "--hf-overrides: it must be JSON"),
        ("--structured-outputs-config 5", "must be a JSON object"),
        ("--port.number 1", "--port: Input should be a valid integer"),
    ],
)
def test_a_bad_object_is_refused_with_the_cause(flags, message):
    with pytest.raises(SettingsError, match=message):
        parse(f"m {flags}")


def test_the_tables_name_flags_that_exist_and_hide_no_setting():
    assert {field_of(name).partition(".")[0] for name in [*RENAMED.values(), *OPPOSITES.values()]} <= set(
        Settings.model_fields
    )
    assert set(map(field_of, SHORT.values())) <= set(KINDS)
    assert all(rule.listed for name, rule in IGNORING.items() if name in REFUSING or name in Settings.model_fields)
    assert all(rule.listed for name, rule in REFUSING.items() if name in Settings.model_fields)


def test_a_file_and_the_builders_arguments_take_the_same_names(tmp_path):
    (tmp_path / "s.yaml").write_text(FILE)
    expected = Settings(
        model="m",
        enable_prefix_caching=False,
        disable_log_requests=True,
        reasoning_parser="qwen3",
        default_chat_template_kwargs={"enable_thinking": False, "date_string": "2024-01-02"},
        hf_overrides={"rope_scaling": {"factor": 4.0}},
    ).model_dump()
    assert parse(f"--config {tmp_path}/s.yaml").model_dump() == expected
    assert from_values(yaml.safe_load(FILE)).model_dump() == expected


def test_a_flag_outranks_the_file_and_the_environment_under_any_name(tmp_path, monkeypatch):
    (tmp_path / "s.yaml").write_text("no-enable-prefix-caching: true\ndisable-log-requests: true\nmax-model-len: 64")
    monkeypatch.setenv("LOCKSTEP_DEVICE_MEMORY_UTILIZATION", "0.3")
    monkeypatch.setenv("LOCKSTEP_ENABLE_SLEEP_MODE", "1")
    flags = "--enable-prefix-caching --enable-log-requests --max-model-len auto --no-enable-sleep-mode"
    assert (
        parse(f"m --config {tmp_path}/s.yaml {flags} --gpu-memory-utilization 0.9").model_dump()
        == Settings(model="m").model_dump()
    )
    assert parse("m --no-enable-sleep-mode").gpu_memory_utilization == 0.3


def test_a_refused_variable_stops_the_start_unless_it_asks_for_nothing(monkeypatch):
    for name in REFUSING.keys() - Settings.model_fields.keys() - {"attention_config"}:
        variable = f"LOCKSTEP_{name.upper()}"
        monkeypatch.setenv(variable, '{"a": 1}')
        with pytest.raises(SettingsError, match=rf"{variable}\S* (\S+ )?cannot be used"):
            without_vllm_flags({})
        monkeypatch.setenv(variable, "false")
    assert without_vllm_flags({}) == {}


def test_a_misspelt_variable_gets_a_warning_and_those_of_kubernetes_none(monkeypatch, warnings):
    for name in ("MAXLEN", "SERVICE_HOST", "SERVICE_PORT_HTTP", "PORT_8000_TCP_ADDR", "HEAD_SVC_PORT"):
        monkeypatch.setenv(f"LOCKSTEP_{name}", "x")
    parse("m")
    assert warnings == ["ignoring LOCKSTEP_MAXLEN (there is no such setting)"]


def test_a_hub_token_goes_to_this_process_alone_and_is_never_shown(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "old")
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    assert "hf_secret" not in str(parse("m --hf-token hf_secret").model_dump())
    assert os.environ["HF_TOKEN"] == "hf_secret"
    for attempt in (
        lambda: parse("m --hf-token hf_secret --address auto"),
        lambda: from_values({"hf-token": "hf_secret"}),
    ):
        with pytest.raises(SettingsError, match="set HF_TOKEN on every node") as raised:
            attempt()
        assert "hf_secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-pcp 2", "--prefill-context-parallel-size cannot be used"),
        ("--ssl-keyfile key.pem", "--ssl-keyfile needs --ssl-certfile"),
        ("--grpc-port 8000", "are both 8000"),
        ("--otlp-traces-endpoint http://127.0.0.1:4318/v1/traces", "has a path"),
    ],
)
def test_plan_refuses_what_serve_refuses(capsys, flags, message):
    for command in ("serve", "plan"):
        assert main([command, "m", *flags.split()]) == 2
        assert message in capsys.readouterr().err


def test_the_version_is_the_installed_one(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == importlib.metadata.version("lockstep-serve") + "\n"


@pytest.mark.parametrize(
    "limit", [".image 2", " image=2,video=0", """ '{"image":2}'""", """ '{"image":{"count":2}}'"""]
)
def test_each_spelling_of_the_limit_on_images_is_read(limit):
    assert parse(f"m --limit-mm-per-prompt{limit}").limit_mm_per_prompt["image"] == 2


def test_a_url_in_place_of_a_media_domain_is_refused():
    with pytest.raises(SettingsError, match="one host's exact name"):
        parse("m --allowed-media-domains https://images.example.com/")
