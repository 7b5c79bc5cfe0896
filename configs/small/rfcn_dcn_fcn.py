# Deformable R-FCN with an FCN-8s head on its backbone. It needs COCO data with segmentations.
_base_ = "rfcn_dcn.py"

model = dict(
    type="DetectorWithFCN",
    seg_head=dict(type="FCNSegHead", num_classes=81, stride=8),
)

train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations", with_bbox=True),
    dict(type="LoadSegMap"),
    dict(type="Resize", scale=(384, 384), keep_ratio=True),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PackDetInputs"),
]
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
val_evaluator = [dict(type="COCOScores"), dict(type="FCNMetric")]
test_evaluator = val_evaluator
optim_wrapper = dict(
    paramwise_cfg=dict(custom_keys=dict(scores=dict(lr_mult=10.0), upsamplers=dict(decay_mult=0.0)))
)
