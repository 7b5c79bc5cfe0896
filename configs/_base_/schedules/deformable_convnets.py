# The COCO recipe of Deformable ConvNets. The authors train for 8 epochs that each include every
# image and its mirror image, which equals 16 epochs here. Their weight decay of 5e-4 applies to
# gradients summed over 8 GPUs.
_base_ = "loops.py"

train_cfg = dict(max_epochs=16)
optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="SGD", lr=5e-4, momentum=0.9, weight_decay=5e-4 / 8),
    paramwise_cfg=dict(dcn_offset_lr_mult=1.0),
)
# The learning rate is 5e-4 per image in a step, so 4e-3 with eight processes.
auto_scale_lr = dict(enable=True, base_batch_size=1)
warm_up = dict(
    type="ShareOfRun", by_epoch=False, base_type="ConstantLR", factor=0.1, stop=0.05, max_steps=1000
)
param_scheduler = [
    warm_up,
    dict(type="ShareOfRun", by_epoch=False, base_type="MultiStepLR", milestones=[2 / 3]),
]

# These rules leave the COCO and VOC recipes unchanged. See docs/detectors.md.
fit_to_data = dict(anchors=True, optimizer=True, side_by_side=True)
