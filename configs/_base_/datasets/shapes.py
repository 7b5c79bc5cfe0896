# Synthetic shapes, as with --data demo.
_base_ = "coco.py"

train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations", with_bbox=True),
    dict(type="Resize", scale=(128, 128), keep_ratio=True),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PackDetInputs"),
]
test_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="Resize", scale=(128, 128), keep_ratio=True),
    dict(type="PackDetInputs"),
]
shapes = dict(data_root=None, ann_file="demo", data_prefix=dict(img=""))
train_dataloader = dict(batch_size=8, dataset=dict(shapes, pipeline=train_pipeline))
val_dataloader = dict(dataset=dict(shapes, pipeline=test_pipeline))
test_dataloader = val_dataloader
