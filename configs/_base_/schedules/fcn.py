# SGD on full images, as in the FCN paper, with a polynomial decay.
_base_ = "loops.py"

train_cfg = dict(max_epochs=50, val_interval=5)
optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="SGD", lr=1e-4, momentum=0.9, weight_decay=5e-4),
    paramwise_cfg=dict(
        bias_lr_mult=2.0,
        bias_decay_mult=0.0,
        # Weight decay would move the upsampling weights away from bilinear interpolation.
        custom_keys=dict(upsamplers=dict(decay_mult=0.0)),
    ),
)
auto_scale_lr = dict(enable=False, base_batch_size=1)
param_scheduler = [dict(type="PolyLR", power=0.9, by_epoch=False)]
