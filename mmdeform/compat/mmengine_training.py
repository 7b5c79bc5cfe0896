"""Patches to mmengine's runner, optimizers and distributed training."""

from types import ModuleType
from typing import TYPE_CHECKING, Any

from .import_hook import run_after_import

if TYPE_CHECKING:
    from mmengine.config import Config
    from mmengine.optim import DefaultOptimWrapperConstructor
    from mmengine.runner import Runner
    from torch import nn


def _requests_safe_runner(cfg: "Config | dict") -> bool:
    if "runner_type" in cfg:
        return cfg["runner_type"] == "SafeRunner"
    imports = (cfg.get("custom_imports") or {}).get("imports") or []
    names = [imports] if isinstance(imports, str) else imports
    return any(name.partition(".")[0] == "mmdeform" for name in names)


@run_after_import("mmengine.runner")
def patch_runner_type(runner: ModuleType) -> None:
    """Make `Runner.from_cfg` build a `SafeRunner` if the config requests that runner."""
    upstream_from_cfg = runner.Runner.from_cfg.__func__

    def build_runner(cls: "type[Runner]", cfg: "Config | dict") -> "Runner":
        if cls is runner.Runner and _requests_safe_runner(cfg):
            from mmdet.registry import RUNNERS

            return RUNNERS.get("SafeRunner").from_cfg(cfg)
        return upstream_from_cfg(cls, cfg)

    runner.Runner.from_cfg = classmethod(build_runner)


@run_after_import("mmengine.optim")
def patch_offset_learning_rate(optim: ModuleType) -> None:
    """Apply `dcn_offset_lr_mult` to the offset predictors of mmdeform's and mmcv's layers.

    If a key in `custom_keys` matches a predictor, its `lr_mult` is multiplied by
    `dcn_offset_lr_mult`. If that key contains "offset", its `lr_mult` is used alone.
    """
    from mmengine.logging import print_log

    upstream_add_params = optim.DefaultOptimWrapperConstructor.add_params

    def add_params(
        self: "DefaultOptimWrapperConstructor",
        params: list[dict],
        module: "nn.Module",
        prefix: str = "",
        is_dcn_module: float | None = None,
    ) -> None:
        # mmengine calls this method for each submodule, after its parent.
        predictors = vars(self).setdefault("offset_predictors", set())
        predictors.update(map(module.get_submodule, getattr(module, "offset_predictor_names", ())))
        is_dcn_module = is_dcn_module or module in predictors
        start = len(params)
        upstream_add_params(self, params, module, prefix, is_dcn_module)
        multiplier = self.paramwise_cfg.get("dcn_offset_lr_mult")
        is_predictor = module in predictors or (is_dcn_module and prefix.endswith("conv_offset"))
        if multiplier is None or not is_predictor:
            return
        names = {parameter: name for name, parameter in module.named_parameters(prefix)}
        custom_keys = self.paramwise_cfg.get("custom_keys", {})
        for group in params[start:]:
            name = names[group["params"][0]]
            key = max(sorted(key for key in custom_keys if key in name), key=len, default="")
            lr = self.base_lr * custom_keys.get(key, {}).get("lr_mult", 1) * multiplier
            if "offset" not in key and group.get("lr") != lr:
                group["lr"] = lr
                print_log(f"paramwise_options -- {name}:lr={lr}", "current")

    optim.DefaultOptimWrapperConstructor.add_params = add_params


@run_after_import("mmengine.optim")
def patch_cpu_amp(optim: ModuleType) -> None:
    """Make `AmpOptimWrapper` accept a CPU device, with gradient scaling disabled."""
    import torch
    from mmengine.device import get_device

    wrapper_module = optim.optimizer.amp_optimizer_wrapper
    gpu_scaler = wrapper_module.GradScaler

    def create_scaler(*args: Any, **kwargs: Any) -> torch.amp.GradScaler:
        if get_device() != "cpu":
            return gpu_scaler(*args, **kwargs)
        # bfloat16 has the range of float32, so the loss needs no scaling.
        return torch.amp.GradScaler("cpu", *args, **dict(kwargs, enabled=False))

    wrapper_module.GradScaler = create_scaler
    wrapper_module.is_cuda_available = lambda: get_device() in ("cpu", "cuda")


@run_after_import("mmengine.model")
def patch_cpu_distributed(model: ModuleType) -> None:
    """Make `--launcher pytorch` use the Gloo backend and no `device_ids` on a CPU."""
    import torch
    from mmengine.device import get_device
    from mmengine.dist import utils

    upstream_init_dist = utils._init_dist_pytorch
    upstream_init_wrapper = model.MMDistributedDataParallel.__init__

    def init_process_group(backend: str, init_backend: str = "torch", **kwargs: Any) -> None:
        if get_device() == "cpu":
            torch.distributed.init_process_group("gloo", **kwargs)
        else:
            upstream_init_dist(backend, init_backend, **kwargs)

    def init_wrapper(self: "nn.Module", *args: object, **kwargs: object) -> None:
        if get_device() == "cpu":
            kwargs.pop("device_ids", None)
        upstream_init_wrapper(self, *args, **kwargs)

    utils._init_dist_pytorch = init_process_group
    model.MMDistributedDataParallel.__init__ = init_wrapper


@run_after_import("mmengine.dist")
def patch_result_collection(package: ModuleType) -> None:
    """Gather results through the process group, because hosts may not share `./.dist_test`."""
    dist = package.dist
    collect_through_directory = dist.collect_results_cpu

    def collect_results(result_part: list, size: int, tmpdir: str | None = None) -> list | None:
        if tmpdir:
            return collect_through_directory(result_part, size, tmpdir)
        return dist.collect_results_gpu(result_part, size)

    dist.collect_results_cpu = collect_results
