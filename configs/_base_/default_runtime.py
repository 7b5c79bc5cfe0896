custom_imports = dict(imports=["mmdeform"])
default_scope = "mmdet"
runner_type = "SafeRunner"

default_hooks = dict(
    logger=dict(type="LoggerHook", interval=50),
    checkpoint=dict(
        type="SafeCheckpointHook", interval=1, max_keep_ckpts=3, save_best="auto", rule="greater"
    ),
    visualization=dict(type="PictureHook", draw=False),  # --show-dir enables this hook.
)
env_cfg = dict(dist_cfg=dict(backend="nccl"), mp_cfg=dict(opencv_num_threads=0))
visualizer = dict(
    type="DetLocalVisualizer", name="visualizer", vis_backends=[dict(type="LocalVisBackend")]
)
log_processor = dict(type="LogProcessor", window_size=50, by_epoch=True)
randomness = dict(seed=0)
load_from = None
resume = False
