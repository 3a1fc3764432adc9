"""moto's S3 server on loopback, with an environment that points at it and looks nothing else up."""

import logging
import os
import threading
import uuid

import boto3
import pytest
from moto.server import DomainDispatcherApplication, create_backend_app
from s3fs import S3FileSystem
from werkzeug.serving import make_server

ACCESS_KEY, SECRET_KEY = "AKIAPRIVATEACCESS", "private/secret+key"


class Store:
    """While `refuses(method, path)` is true, a request gets a 403 that quotes the access key, as some stores' do."""

    def __init__(self):
        self.bucket, self.refuses = uuid.uuid4().hex, lambda method, path: False
        self._moto = DomainDispatcherApplication(create_backend_app)
        self.server = make_server("127.0.0.1", 0, self._answer, threaded=True)

    def _answer(self, request, start):
        if not self.refuses(request["REQUEST_METHOD"], request["PATH_INFO"]):
            return self._moto(request, start)
        request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
        start("403 Forbidden", [("content-type", "application/xml")])
        return [f"<Error><Code>AccessDenied</Code><Message>{ACCESS_KEY} may not</Message></Error>".encode()]

    def url(self, name):
        return f"s3://{self.bucket}/{name}"

    def put(self, name, content):
        self.client.put_object(Bucket=self.bucket, Key=name, Body=content)

    def get(self, name):
        return self.client.get_object(Bucket=self.bucket, Key=name)["Body"].read()

    def names(self, prefix=""):
        listing = self.client.list_objects_v2(Bucket=self.bucket, Prefix=prefix)
        return [each["Key"] for each in listing.get("Contents", [])]


@pytest.fixture
def store(monkeypatch, caplog):
    store = Store()
    caplog.set_level(logging.WARNING, "werkzeug")
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    for name, value in {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{store.server.port}",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)
    S3FileSystem.clear_instance_cache()
    threading.Thread(target=store.server.serve_forever, args=[0.01], daemon=True).start()
    store.client = boto3.Session().client("s3")
    store.client.create_bucket(Bucket=store.bucket)
    yield store
    store.server.shutdown()
