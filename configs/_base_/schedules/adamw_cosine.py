# For short runs: AdamW, with a warm-up and a cosine decay that scale with the epoch count.
_base_ = "loops.py"

optim_wrapper = dict(
    type="OptimWrapper", optimizer=dict(type="AdamW", lr=1e-3, weight_decay=0.05, fused=True)
)
auto_scale_lr = dict(enable=False, base_batch_size=2)
param_scheduler = [
    dict(
        type="ShareOfRun",
        by_epoch=False,
        base_type="LinearLR",
        start_factor=0.05,
        stop=0.15,
        max_steps=50,
    ),
    dict(type="CosineAnnealingLR", by_epoch=False),
]
