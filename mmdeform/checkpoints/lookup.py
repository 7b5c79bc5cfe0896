"""Find the checkpoint that mmdet publishes for a config."""

import os

from mmengine.config import Config

from ..config import read_config
from ..config.baseline import create_baseline_config
from ..config.model_index import find_listed_configs, read_model_index
from ..config.overrides import Overrides
from ..errors import UserError
from .config_compatibility import find_model_differences, format_differences


def find_pretrained_url(cfg: Config, overrides: Overrides) -> str:
    """Return the checkpoint URL that mmdet's model index lists for `cfg` or for a base config.

    Raise `UserError` unless the listed model equals the model of `cfg` or of its non-deformable
    baseline. The keys in `overrides` may differ.
    """
    name, baseline, reason = cfg.filename or "the config", create_baseline_config(cfg), ""
    for path in find_listed_configs(name) if os.path.isfile(name) else ():
        listed, url = read_config(path), read_model_index()[path]
        differences = [find_model_differences(each, listed, overrides) for each in (cfg, baseline)]
        if not all(differences):
            return url
        reason = reason or (
            f"\nThe index lists {url} for {path.name}, but the models differ:"
            f"{format_differences(min(differences, key=len))}"
        )
    raise UserError(
        f"mmdet's model index lists no checkpoint for {name}. Pass a file, a URL or "
        f"hf://OWNER/MODEL/FILE{reason}"
    )
