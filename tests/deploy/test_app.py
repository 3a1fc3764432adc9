"""The builder, as far as it goes without a cluster."""

import shutil

import pytest

from lockstep.deploy.app import build
from lockstep.deploy.errors import SettingsError
from tests import oracle


def test_an_address_in_the_arguments_is_refused_since_serve_would_ignore_it():
    with pytest.raises(SettingsError, match=r"`host` cannot be in `args`.*http_options"):
        build({"model": "m", "host": "127.0.0.1"})


def test_a_certificate_in_the_environment_is_refused_since_the_port_would_stay_plain(monkeypatch):
    monkeypatch.setenv("LOCKSTEP_SSL_CERTFILE", "a.pem")
    with pytest.raises(SettingsError, match=r"TLS cannot be set.*http_options"):
        build({"model": "m"})


def test_a_checkpoint_whose_ingress_could_not_start_fails_the_build(tmp_path):
    for path in oracle.model_folder(oracle.DISTILGPT2).glob("*.json"):
        shutil.copy(path, tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{% if %}")
    with pytest.raises(ValueError, match="template"):
        build({"model": str(tmp_path), "load-format": "dummy"})
