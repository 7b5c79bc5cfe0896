# Pascal VOC in data/VOCdevkit: trained on 2007 and 2012 trainval, and evaluated on 2007 test.
_base_ = "coco.py"

voc = dict(data_root="data/VOCdevkit", data_prefix=dict(img=""))
trainval = ["VOC2007/ImageSets/Main/trainval.txt", "VOC2012/ImageSets/Main/trainval.txt"]
train_dataloader = dict(dataset=dict(voc, ann_file=trainval))
val_dataloader = dict(dataset=dict(voc, ann_file="VOC2007/ImageSets/Main/test.txt"))
test_dataloader = val_dataloader
val_evaluator = [dict(type="COCOScores"), dict(type="VOCScores")]
test_evaluator = val_evaluator
