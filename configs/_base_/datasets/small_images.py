# Small images with a batch size of 2, for training on a laptop.
_base_ = "coco.py"

train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations", with_bbox=True),
    dict(type="Resize", scale=(384, 384), keep_ratio=True),
    dict(type="ScaleJitter", zoom=1.2),
    dict(type="BrightnessJitter"),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PackDetInputs"),
]
test_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="Resize", scale=(384, 384), keep_ratio=True),
    dict(type="PackDetInputs"),
]
train_dataloader = dict(batch_size=2, dataset=dict(pipeline=train_pipeline))
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader

# These rules adapt the config to the dataset. See docs/detectors.md.
fit_to_data = dict(image_size=True, repeats=True, side_by_side=True)
