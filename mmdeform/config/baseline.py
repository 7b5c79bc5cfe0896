"""Derive the non-deformable baseline of a config."""

import copy

from mmengine.config import Config

from .traversal import ConfigNode, get_type_name, walk_config_nodes

_DEFORMABLE_CONVS = "DCN", "DCNv2", "DeformConv"
_DEFORMABLE_POOLS = "DeformRoIPoolPack", "ModulatedDeformRoIPoolPack"
_EXTRACTOR_KEYS = "roi_layer", "out_channels", "featmap_strides", "finest_scale", "init_cfg"
# Maps each option that enables deformation to the value that disables deformation.
_DISABLED_VALUES = dict(
    deformable=False, dcn=None, dcn_cfg=None, dcn_on_last_conv=False, use_dcn=False, num_dcn=0
)


def create_baseline_config(cfg: Config) -> Config:
    """Return a copy of `cfg` without deformable convolution and deformable pooling.

    Deformable attention is kept, because no config option disables it.
    """
    baseline = copy.deepcopy(cfg)
    for node in list(walk_config_nodes(baseline.model)):
        remove_deformable_wrapper(node)
        if get_type_name(node) in _DEFORMABLE_POOLS:
            _replace_type(node, "RoIAlign", ("output_size", "sampling_ratio"))
        if get_type_name(node.get("conv_cfg") or {}) in _DEFORMABLE_CONVS:
            node["conv_cfg"] = None
        if get_type_name(node) == "CTResNetNeck":  # Its default is use_dcn=True.
            node["use_dcn"] = False
        node.update({key: value for key, value in _DISABLED_VALUES.items() if node.get(key)})
    return baseline


def remove_deformable_wrapper(node: ConfigNode) -> None:
    """Convert `node` in place from `Deformable` or `DeformRoIExtractor` to its standard type."""
    if get_type_name(node) == "Deformable":
        node["type"] = node.pop("base_type")
        node.pop("deform", None)
    if get_type_name(node) == "DeformRoIExtractor":
        _replace_type(node, "SingleRoIExtractor", _EXTRACTOR_KEYS)


def _replace_type(node: ConfigNode, type_name: str, retained_keys: tuple[str, ...]) -> None:
    retained = {key: node[key] for key in retained_keys if key in node}
    node.clear()
    node.update(retained, type=type_name)
