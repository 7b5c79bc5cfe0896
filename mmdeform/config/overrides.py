"""The options that the user set for a run, which config resolution must not change."""

import dataclasses
import os

from mmengine.config import Config

from .loader import read_config
from .options import Options
from .traversal import flatten_config, get_detector_config


@dataclasses.dataclass(frozen=True)
class Overrides:
    options: Options = dataclasses.field(default_factory=dict)

    @classmethod
    def from_file_diff(cls, cfg: Config) -> "Overrides":
        """Return the values that differ between `cfg` and the file `cfg.filename`.

        mmdet's tools merge their options into `cfg` before they create the runner, so this
        comparison recovers the options.
        """
        if not os.path.isfile(cfg.filename or ""):
            return cls()
        file_values, values = (
            flatten_config(dict(settings, model=get_detector_config(settings)))
            for settings in (read_config(cfg.filename).to_dict(), cfg.to_dict())
        )
        return cls({k: v for k, v in values.items() if k not in file_values or file_values[k] != v})

    def __contains__(self, key: str) -> bool:
        """Return whether the user set `key` or one of its parent nodes."""
        return any(f"{key}.".startswith(f"{option}.") for option in self.options)

    @property
    def has_pipeline_scale(self) -> bool:
        return any(".pipeline." in key and key.endswith(".scale") for key in self.options)
