# FCN-8s with ResNet-18 and a deformable conv5, for fine-tuning on a laptop.
_base_ = ["fcn8s.py", "../_base_/deformable.py"]

model = dict(backbone=_base_.deformable_r18)
