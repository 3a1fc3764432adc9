import socket

import pytest

from benchmarks.server import free_port
from deploy.blueprint import draw_blueprint, inspect_model
from deploy.cli import main, parse_settings
from deploy.errors import SettingsError
from tests import oracle

YAML = "# Café\nmodel: some/model\ntensor-parallel-size: 3\nmax_model_len: 2K\nenable-prefix-caching: false\n"


def parse(line):
    return parse_settings(["serve", *line.split()])


def test_flags_outrank_the_file_which_outranks_the_environment(tmp_path, monkeypatch):
    (tmp_path / "s.yaml").write_text("port: 2\nseed: 2\n")
    for name in ("PORT", "SEED", "BLOCK_SIZE"):
        monkeypatch.setenv(f"LOCKSTEP_{name}", "3")
    settings = parse(f"m --port 1 --config {tmp_path}/s.yaml")
    assert (settings.port, settings.seed, settings.block_size) == (1, 2, 3)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", " \n\n"])
def test_a_file_as_people_save_it_reads_as_the_clean_one(tmp_path, encoding, line_end):
    (tmp_path / "s.yaml").write_bytes(YAML.replace("\n", line_end).encode(encoding))
    clean = parse("some/model -tp 3 --max-model-len 2048 --no-enable-prefix-caching")
    assert parse(f"--config {tmp_path}/s.yaml") == clean


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: m\nprot: 1", "--prot: there is no such setting"),
        ("model: m\nmax-num-seqs: 1\nmax_num_seqs: 2", "sets max_num_seqs twice"),
        ("- model", "setting: value"),
        ("model: [", "not valid YAML"),
        ("port: 1", "--model: Field required"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, text, message):
    (tmp_path / "s.yaml").write_text(text)
    with pytest.raises(SettingsError, match=message):
        parse(f"--config {tmp_path}/s.yaml")


def test_the_port_variable_that_kubernetes_injects_is_not_a_setting(monkeypatch):
    monkeypatch.setenv("LOCKSTEP_PORT", "tcp://127.0.0.1:8000")
    assert parse("m").port == 8000


def test_keys_come_from_flags_or_either_variable_and_stay_out_of_print(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "from-vllm")
    assert parse("m").api_key == ["from-vllm"]
    assert parse("m --api-key one two").api_key == ["one", "two"]
    assert parse("m --api-key one --api-key two").api_key == ["one", "two"]
    monkeypatch.setenv("LOCKSTEP_API_KEY", "12345")
    assert parse("m").api_key == ["12345"]
    assert "12345" not in repr(parse("m"))


def test_harmless_vllm_flags_are_accepted_and_others_refused():
    assert parse("m --swap-space 2 --disable-log-requests --max_num_seqs=4 --dtype half").max_num_seqs == 4
    with pytest.raises(SettingsError, match=r"--trust-remote-code cannot be used: .* never run"):
        parse("m --trust-remote-code")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-tp 13", "12 query heads"),
        ("-tp 0", "--tensor-parallel-size"),
        ("--max-model-len 2048", "is 2048, but the model has 1024 positions"),
        ("--gpu-memory-utilization 1.5", "not '1.5'"),
        ("--chat-template /no/such/file", "cannot read /no/such/file"),
        ("-tp 2 --min-tensor-parallel-size 3", "is 3, above"),
        ("--port {busy}", "cannot listen on 127.0.0.1:"),
    ],
)
def test_the_command_refuses_bad_settings_in_one_line_before_starting_ray(capsys, monkeypatch, flags, message):
    monkeypatch.setattr("deploy.serve.local_ray", lambda *_, **__: pytest.fail("it went on to start Ray"))
    with socket.create_server(("127.0.0.1", 0)) as busy:
        arguments = ["--port", str(free_port()), *flags.format(busy=busy.getsockname()[1]).split()]
        assert main(["serve", str(oracle.model_folder(oracle.DISTILGPT2)), *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(("gpus", "device", "size"), [(0, "cpu", 2), (4, "cuda", 4), (16, "cuda", 12)])
def test_auto_takes_every_gpu_that_the_model_can_use_or_two_cpu_ranks(gpus, device, size):
    settings = parse(f"{oracle.model_folder(oracle.DISTILGPT2)} -tp auto")
    group = draw_blueprint(settings, inspect_model(settings, download_weights=False), gpus).group
    assert (group.worker.device, group.worker.backend, group.size) == (device, device, size)
