"""Says what each layer of a manifest holds, by the conventions of ORAS, ModelPack, KitOps and container images."""

import re
from typing import Any

from specfleet_store.weights.errors import FetchError
from specfleet_store.weights.files import is_model_file, safe_path
from specfleet_store.weights.source import Blob

DIGEST = re.compile(r"sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}")
_PATH_ANNOTATIONS = ("org.cncf.model.filepath", "org.cnai.model.filepath", "org.opencontainers.image.title")
_ORAS_FOLDER = "io.deis.oras.content.unpack"
_ORAS_FILE_TYPE = "application/vnd.oci.image.layer.v1.tar"
"""`oras push` gives a file this type, though it packs it into nothing."""
_IMAGE_CONFIGS = ("application/vnd.oci.image.config.v1+json", "application/vnd.docker.container.image.v1+json")
_BESIDE_THE_MODEL = re.compile(r"application/vnd\.(cncf\.model|cnai\.model|kitops\.modelkit)\.(code|docs?|dataset)\.")
_FOREIGN_FILE = re.compile(r".*\.(bin|pt|pth|ckpt|pkl|py|md|onnx|h5|msgpack)")
"""An archive of such a name holds just that file. Other names, such as Qwen2.5-7B, may be those of folders."""
_TARBALL = re.compile(r".*\.(tar|tar\.gz|tgz)")


def layer_blobs(manifest: dict[str, Any]) -> list[Blob]:
    """Leaves out the layers that are no part of any model. A malformed manifest may raise any kind of error."""
    is_image = manifest.get("config", {}).get("mediaType") in _IMAGE_CONFIGS
    blobs = (_blob(layer, is_image=is_image) for layer in manifest["layers"])
    return [blob for blob in blobs if blob]


def _blob(layer: dict[str, Any], *, is_image: bool) -> Blob | None:
    digest = layer["digest"]
    size_bytes = layer["size"]
    if not DIGEST.fullmatch(digest) or type(size_bytes) is not int or size_bytes < 0:
        raise ValueError("a layer needs a digest and a size")
    media_type = layer.get("mediaType", "")
    annotations = layer.get("annotations") or {}
    name = safe_path(next(filter(None, map(annotations.get, _PATH_ANNOTATIONS)), ""))

    is_oras_file = bool(name) and media_type == _ORAS_FILE_TYPE and not is_image
    is_folder = annotations.get(_ORAS_FOLDER) == "true" or bool(_TARBALL.fullmatch(name))
    is_archive = is_folder or (".tar" in media_type and not is_oras_file)
    if not is_archive:
        return Blob(name, digest, size_bytes) if name else None
    # Packers take merges.txt for a document and a chat template for code, so a file's name comes before its type.
    if is_folder or not is_model_file(name):
        if _BESIDE_THE_MODEL.match(media_type) or _FOREIGN_FILE.fullmatch(name):
            return None
        name = ""
    if media_type.endswith("zstd"):
        raise FetchError(f"its layer {digest:.19} is compressed with zstd; push it with gzip or no compression")
    return Blob(name, digest, size_bytes, is_archive=True)
