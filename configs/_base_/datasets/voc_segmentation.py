# Pascal VOC 2012's masks in data/VOCdevkit, without cropping.
# VOC's images are at most 500 pixels per side, so `Resize` mainly limits other datasets.
train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadSegMap"),
    dict(type="Resize", scale=(500, 500), keep_ratio=True),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PackDetInputs"),
]
test_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="Resize", scale=(500, 500), keep_ratio=True),
    dict(type="PackDetInputs"),
]
train_dataloader = dict(
    batch_size=1,
    sampler=dict(type="DefaultSampler", shuffle=True),
    dataset=dict(
        type="SegmentationDataset",
        data_root="data/VOCdevkit/VOC2012",
        ann_file="ImageSets/Segmentation/train.txt",
        pipeline=train_pipeline,
    ),
)
val_dataloader = dict(
    batch_size=1,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(
        type="SegmentationDataset",
        data_root="data/VOCdevkit/VOC2012",
        ann_file="ImageSets/Segmentation/val.txt",
        test_mode=True,
        pipeline=test_pipeline,
    ),
)
test_dataloader = val_dataloader
val_evaluator = [dict(type="FCNMetric")]
test_evaluator = val_evaluator
