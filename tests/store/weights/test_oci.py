"""Registries, against Debian's. ORAS pushes every layout: its own, and those of other tools as they document them."""

import base64
import hashlib
import io
import json
import tarfile
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, utils

from specfleet_store.weights.docker_config import find_login
from specfleet_store.weights.url import parse_url
from specfleet_store.weights.variables import CA_ENV, REGISTRY_AUTH_ENV
from tests.store.weights.failures import lasting
from tests.support.certificates import Authority
from tests.support.hub import read_files
from tests.support.model_stores import PASSWORD, USER, Registry, docker_config

pytestmark = pytest.mark.slow
IMAGE = "application/vnd.oci.image.config.v1+json"
IMAGE_LAYER = "application/vnd.oci.image.layer.v1.tar+gzip"
MANIFEST = "application/vnd.oci.image.manifest.v1+json"
FILEPATH = "org.cncf.model.filepath"
BASIC = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()


def tar(files, mode="w"):
    """A value that is a string stands for a symbolic link."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            if isinstance(data, str):
                member.type = tarfile.SYMTYPE
                member.linkname = data
            else:
                member.size = len(data)
            archive.addfile(member, io.BytesIO(data) if member.size else None)
    return buffer.getvalue()


def under(folder, files):
    return {f"{folder}/{name}": data for name, data in files.items()}


def push_layers(registry, config_type, layers):
    """Pushes a manifest of (media type, bytes, annotations). Returns its URL and its descriptor."""
    reference = registry.new_reference()
    scratch = registry.folder / "upload"

    def push(media_type, data, annotations=None):
        scratch.write_bytes(data)
        registry.oras("blob", "push", reference.rpartition(":")[0], scratch)
        return describe(media_type, data) | {"annotations": annotations or {}}

    manifest = {"schemaVersion": 2, "mediaType": MANIFEST, "config": push(config_type, b"{}")}
    scratch.write_text(json.dumps(manifest | {"layers": [push(*layer) for layer in layers]}))
    registry.oras("manifest", "push", reference, scratch)
    return f"oci://{reference}", describe(MANIFEST, scratch.read_bytes())


def describe(media_type, data):
    return {"mediaType": media_type, "digest": f"sha256:{hashlib.sha256(data).hexdigest()}", "size": len(data)}


def test_files_and_a_folder_from_oras_come_without_pickles_or_code(oci, model, fetch):
    wanted = read_files(model)
    for name in ("pytorch_model.bin", "modeling.py"):
        (model / name).write_text("no")
    assert read_files(fetch(oci.push(model))) == wanted
    assert read_files(fetch(oci.push(model, "."))) == wanted
    assert read_files(fetch(oci.push(model.parent, model.name))) == wanted


def test_a_digest_names_the_same_folder_as_its_tag_and_outlives_it(oci, model, fetch):
    url = oci.push(model)
    digest = oci.oras("resolve", url.removeprefix("oci://")).strip()
    folder = fetch(url)
    (model / "config.json").write_text("{}")
    oci.push(model, url=url)
    assert fetch(f"{url.rpartition(':')[0]}@{digest}") == fetch(f"{url}@{digest}") == folder != fetch(url)


@pytest.mark.full
@pytest.mark.parametrize("packing", ["raw", "tar", "tar+gzip"])
def test_a_modelpack(oci, model, fetch, packing):
    files = read_files(model)
    layers = []
    for name, data in (files | {"README.md": b"no", "optimizer.pt": b"no"}).items():
        kind = {"safetensors": "weight", "json": "weight.config", "jinja": "code"}.get(name.rpartition(".")[2], "doc")
        blob = data if packing == "raw" else tar({name: data}, "w:gz" if "gzip" in packing else "w")
        layers.append((f"application/vnd.cncf.model.{kind}.v1.{packing}", blob, {FILEPATH: name}))
    url, _ = push_layers(oci, "application/vnd.cncf.model.config.v1+json", layers)
    assert not list(fetch(url, weights=False).glob("*.safetensors"))
    assert read_files(fetch(url)) == files


@pytest.mark.full
def test_a_modelkit_comes_without_its_data_set(oci, model, fetch, cache):
    files = read_files(model)
    layers = [
        ("application/vnd.kitops.modelkit.model.v1.tar", tar(under("Qwen2.5-7B", files)), {FILEPATH: "Qwen2.5-7B"}),
        ("application/vnd.kitops.modelkit.dataset.v1.tar", tar({"data/train.json": b"[]"})),
    ]
    url, _ = push_layers(oci, "application/vnd.kitops.modelkit.config.v1+json", layers)
    assert read_files(fetch(url)) == files
    assert not list(cache.rglob("train.json"))


@pytest.mark.full
def test_a_modelcar_behind_an_index_is_read_layer_over_layer(oci, model, fetch, tmp_path):
    files = read_files(model)
    base = {"bin/sh": "busybox", "etc/config.json": b"{}", "models/stale/x.json": b"{}"}
    first = under("models", files | {"config.json": b"old", "removed.json": b"{}"})
    second = under("models", {".wh.removed.json": b"", "config.json": files["config.json"]})
    layers = [base, first | {"models/.wh..wh..opq": b""}, second]
    url, image = push_layers(oci, IMAGE, [(IMAGE_LAYER, tar(layer, "w:gz")) for layer in layers])
    index = {"schemaVersion": 2, "mediaType": "application/vnd.oci.image.index.v1+json"}
    index["manifests"] = [image | {"platform": {"os": "linux", "architecture": "arm64"}}]
    (tmp_path / "index.json").write_text(json.dumps(index))
    oci.oras("manifest", "push", url.removeprefix("oci://"), tmp_path / "index.json")
    assert read_files(fetch(url)) == files


@pytest.mark.full
@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        ((IMAGE_LAYER, tar({"../../../../../escaped.json": b"{}"})), "leads out of the model's folder"),
        (("application/json", b"{}", {FILEPATH: "../../../../../escaped.json"}), "leads out of the model's folder"),
        ((IMAGE_LAYER, tar({"model.safetensors": "../blobs/1"})), "is only a link; copy the model with cp -rL"),
        ((IMAGE_LAYER, tar({"a/config.json": b"{}", "b/config.json": b"{}"})), "several models, in a, b"),
        ((IMAGE_LAYER, tar({"config.json": bytes(9000)})[:2000]), "is no sound tar archive"),
        (("application/vnd.oci.image.layer.v1.tar+zstd", b"z"), "compressed with zstd"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_layer_is_refused(oci, fetch, tmp_path, layer, cause):
    assert cause in lasting(fetch, push_layers(oci, IMAGE, [layer])[0])
    assert not list(tmp_path.rglob("escaped.json"))


def test_no_file_is_written_through_a_link_or_to_an_absolute_path(oci, model, fetch, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    files = read_files(model) | {"door": str(outside), "door/a.json": b"{}", f"{outside}/b.json": b"{}"}
    fetch(push_layers(oci, IMAGE, [(IMAGE_LAYER, tar(files))])[0])
    assert not list(outside.iterdir())


def test_a_wrong_password_tag_or_blob_is_named(oci, model, fetch, monkeypatch):
    weights = f"weights of {model}".encode()  # No other test has this blob.
    (model / "model.safetensors").write_bytes(weights)
    url = oci.push(model)
    assert "has no tag v2 for the repository team/model-" in lasting(fetch, url.replace(":v1", ":v2"))
    blob = oci.blob_file(hashlib.sha256(weights).hexdigest())
    blob.write_bytes(weights[::-1])
    assert "model.safetensors does not match its digest" in lasting(fetch, url)
    blob.unlink()
    assert "has no blob of model.safetensors" in lasting(fetch, url)
    monkeypatch.setenv(REGISTRY_AUTH_ENV, docker_config(oci.host, "wrong"))
    assert "refuses the credentials (401 UNAUTHORIZED)" in lasting(fetch, url)
    monkeypatch.setenv(REGISTRY_AUTH_ENV, docker_config("127.0.0.1:1"))
    assert "needs credentials" in lasting(fetch, url)
    monkeypatch.setenv(REGISTRY_AUTH_ENV, f"{USER}:{PASSWORD}")
    message = lasting(fetch, url)
    assert "is not a Docker config" in message and PASSWORD not in message


@pytest.mark.parametrize(
    ("key", "url", "matches"),
    [
        ("registry.example.com", "oci://Registry.example.com/team/model", True),
        ("https://registry.example.com/v2/", "oci://registry.example.com/team/model", True),
        ("https://index.docker.io/v1/", "oci://docker.io/team/model", True),
        ("registry.example.com/team", "oci://registry.example.com/team/model", True),
        ("registry.example.com/team", "oci://registry.example.com/team2/model", False),
        ("registry.example.com", "oci://registry.example.com:5000/model", False),
        ("registry.example.com", "oci://registry.example.com.example.org/model", False),
        ("*.example.com", "oci://registry.example.com/model", False),
    ],
)
def test_credentials_are_only_for_the_host_that_they_name(tmp_path, key, url, matches):
    (tmp_path / "docker").mkdir()
    text = json.dumps({"auths": {key: {"auth": BASIC}}}, indent=1) + "\n"
    (tmp_path / "docker/config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert find_login(parse_url(url)) == ((BASIC, "") if matches else None)


@contextmanager
def serving(answer):
    """A server on loopback. `answer` takes the request, and returns a status, headers and a body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = answer(self)
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def token_service(pair):
    """Answers with the tokens that the registry takes: JWTs, signed with the key of this certificate."""
    key = serialization.load_pem_private_key(pair.key.encode(), None)

    def encode(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    def answer(request):
        if request.headers["Authorization"] != f"Basic {BASIC}":
            return 401, {}, b""
        scopes = [scope.split(":") for scope in parse_qs(urlsplit(request.path).query)["scope"]]
        access = [{"type": kind, "name": name, "actions": actions.split(",")} for kind, name, actions in scopes]
        header = {"alg": "ES256", "typ": "JWT", "x5c": [base64.b64encode(pair.der).decode()]}
        claims = {"iss": "issuer", "aud": "registry", "exp": int(time.time()) + 3600, "access": access}
        signed = b".".join(encode(json.dumps(part).encode()) for part in (header, claims))
        numbers = utils.decode_dss_signature(key.sign(signed, ec.ECDSA(hashes.SHA256())))
        token = signed + b"." + encode(b"".join(number.to_bytes(32) for number in numbers))
        return 200, {}, json.dumps({"token": token.decode()}).encode()

    return answer


@pytest.mark.full
def test_a_registry_with_tls_and_tokens_that_redirects_to_a_bucket(minio, model, fetch, tmp_path, monkeypatch):
    """MinIO would refuse a presigned request that also carried the registry's token."""
    (model / "merges.txt").unlink()  # The registry cannot put an empty blob into a bucket.
    authority = Authority()
    keys = {
        "accesskey": minio.environment["AWS_ACCESS_KEY_ID"],
        "secretkey": minio.environment["AWS_SECRET_ACCESS_KEY"],
    }
    bucket = keys | {"region": "us-east-1", "regionendpoint": f"http://{minio.host}", "bucket": minio.new_bucket()}
    with serving(token_service(authority.issue())) as host:
        token = {"realm": f"http://{host}/token", "service": "registry", "issuer": "issuer"}
        token["rootcertbundle"] = str(tmp_path / "registry/ca")
        with Registry(tmp_path / "registry", authority, auth={"token": token}, storage={"s3": bucket}) as registry:
            url = registry.push(model)
            monkeypatch.setenv(REGISTRY_AUTH_ENV, docker_config(registry.host, "wrong"))
            assert "is not trusted" in lasting(fetch, url)
            monkeypatch.setenv(CA_ENV, "\ufeff" + authority.certificate.replace("\n", "\r\n"))
            assert "refuses the credentials" in lasting(fetch, url)
            monkeypatch.setenv(REGISTRY_AUTH_ENV, docker_config(registry.host))
            assert read_files(fetch(url)) == read_files(model)


@pytest.mark.parametrize(
    ("status", "header", "value"), [(307, "Location", "{}"), (401, "WWW-Authenticate", 'Bearer realm="{}"')]
)
def test_a_registry_cannot_point_to_another_host_without_tls(fetch, monkeypatch, status, header, value):
    asked = []
    # Were the request made, it would end at this proxy.
    with serving(lambda request: asked.append(request.path) or (200, {}, b"{}")) as proxy:
        monkeypatch.setenv("http_proxy", f"http://{proxy}")
        monkeypatch.setenv("no_proxy", "unused")
        with serving(lambda _: (status, {header: value.format("http://elsewhere.invalid/token")}, b"")) as host:
            assert "points to elsewhere.invalid without TLS" in lasting(fetch, f"oci://{host}/model")
    assert not asked
