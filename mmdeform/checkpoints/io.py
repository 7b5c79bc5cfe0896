"""Read weights from a file, a URL or Hugging Face, without executing code from the checkpoint."""

import hashlib
import io
import os
import pickle
import re
import sys
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

import safetensors.torch
import torch
from mmengine import fileio
from mmengine.runner import checkpoint as upstream

from ..errors import UserError
from .legacy_format import convert_legacy_file

# mmengine's URL schemes, each with the function that returns its URLs by model name.
_MODEL_ZOOS = {
    "torchvision": upstream.get_torchvision_models,
    "modelzoo": upstream.get_torchvision_models,
    "open-mmlab": upstream.get_external_models,
    "openmmlab": upstream.get_external_models,
    "mmcls": upstream.get_mmcls_models,
}
_HUGGING_FACE_NAME = re.compile(r"hf://([^/@]+/[^/@]+)(?:/([^@]+))?(?:@(.+))?")


@upstream.CheckpointLoader.register_scheme(
    prefixes=["hf://", r".*\.safetensors$", "http://", "https://"], force=True
)
def read_weights(name: str, map_location: str | None = "cpu") -> dict[str, Any]:
    """Return the content of `name`: a path, a URL, an `hf://` name or an mmengine scheme."""
    scheme, separator, model_name = name.partition("://")
    if not separator:
        return _deserialize_file(name, _require_local_file(name), map_location)
    if scheme in _MODEL_ZOOS:
        content = read_weights(_get_model_zoo_url(scheme, model_name), map_location)
        return upstream._process_mmcls_checkpoint(content) if scheme == "mmcls" else content
    if scheme in ("hf", "http", "https"):
        return _read_url(name, map_location)
    loader = upstream.CheckpointLoader._get_checkpoint_loader(name)
    if loader is upstream.load_from_local:
        raise UserError(f"{name}: no checkpoint loader is registered for the scheme {scheme}://")
    if loader in (upstream.load_from_ceph, read_weights):  # An object store.
        return _deserialize_file(name, io.BytesIO(fileio.get(name)), map_location)
    return loader(name, map_location)


def _read_url(url: str, map_location: str | None) -> dict:
    is_new = not url.startswith("hf://") and not _get_cache_path(url).exists()
    path = _download_file(url)
    try:
        return _deserialize_file(url, path, map_location)
    except UserError as error:
        if not is_new:
            raise UserError(f"{error}. To download it again, remove {path}") from error
        path.unlink(missing_ok=True)  # torch.hub also caches an incomplete download.
        raise


def find_latest_checkpoint(directory: Path) -> Path | None:
    """Return the checkpoint in `directory` with the highest epoch or iteration number, or None.

    The file `last_checkpoint` is not read, because it can be stale after a crash.
    """
    paths_by_step = {
        int(match[1]): path
        for path in directory.glob("*.pth")
        if not path.name.startswith("best_") and (match := re.search(r"_(\d+)\.pth$", path.name))
    }
    return paths_by_step[max(paths_by_step)] if paths_by_step else None


def _require_local_file(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_dir():
        latest = find_latest_checkpoint(path)
        hint = f". Its newest checkpoint is {latest}" if latest and latest.exists() else ""
        raise UserError(f"{name}: expected a checkpoint (.pth), got a directory{hint}")
    if path.suffix == ".py":
        raise UserError(f"{name}: expected a checkpoint (.pth), got a config")
    if not path.is_file():
        raise UserError(f"{name}: no such checkpoint file")
    return path


def _get_model_zoo_url(scheme: str, model_name: str) -> str:
    if "mmlab" in scheme:
        model_name = upstream.get_deprecated_model_names().get(model_name, model_name)
    url = _MODEL_ZOOS[scheme]().get(model_name)
    if url is None:
        raise UserError(f"{scheme}://{model_name}: the model is not in mmengine's index")
    return url if "://" in url else os.path.join(upstream._get_mmengine_home(), url)


def _deserialize_file(name: str, file: Path | io.BytesIO, map_location: str | None) -> dict:
    try:
        if isinstance(file, Path) and file.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(file)
        if isinstance(file, io.BytesIO) and name.endswith(".safetensors"):
            return safetensors.torch.load(file.getvalue())
        with file.open("rb") if isinstance(file, Path) else file as stream:
            content = torch.load(convert_legacy_file(stream), map_location, weights_only=True)
    except pickle.UnpicklingError as error:
        rejected_global = re.search(r"GLOBAL (\S+)", str(error))
        detail = f" ({rejected_global[1]})" if rejected_global else ""
        raise UserError(
            f"cannot load checkpoint {name}: the file is corrupt, or contains objects other than "
            f"tensors and built-in types{detail}"
        ) from error
    except Exception as error:
        raise UserError(
            f"cannot load checkpoint {name}: the file is truncated or is not a checkpoint"
        ) from error
    if not isinstance(content, dict):
        raise UserError(f"checkpoint {name} contains a {type(content).__name__}; expected a dict")
    return content


def _get_cache_path(url: str) -> Path:
    """Return the path of `url` in torch's download cache.

    A file name that contains no content hash is prefixed with a hash of `url`.
    """
    name = PurePosixPath(urlsplit(url).path).name
    if not re.search(r"-[0-9a-f]{8,}\.pth$", name):
        name = f"{hashlib.sha256(url.encode()).hexdigest()[:16]}-{name}"
    return Path(torch.hub.get_dir(), "checkpoints", name)


def _download_file(url: str) -> Path:
    """Download `url` unless it is already cached, and return the path of the cached file."""
    hub_name = _HUGGING_FACE_NAME.fullmatch(url)
    if url.startswith("hf://") and not hub_name:
        raise UserError(f"{url}: expected hf://OWNER/MODEL[/FILE][@REVISION]")
    try:
        if hub_name:
            import huggingface_hub  # Slow to import.

            repository, filename, revision = hub_name.groups()
            kwargs: dict[str, Any] = dict(revision=revision) if revision else {}
            filename = filename or "model.safetensors"
            return Path(huggingface_hub.hf_hub_download(repository, filename, **kwargs))
        path = _get_cache_path(url)
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(url, str(path), progress=sys.stderr.isatty())
        return path
    except Exception as error:
        raise UserError(
            f"cannot download {url}: {str(error).strip().splitlines()[0]}\n"
            "Check the URL and the network, or pass a local file: --pretrained FILE for a "
            "detector, or --cfg-options model.backbone.init_cfg.checkpoint=FILE for a backbone"
        ) from error
