# The hooks and backbones that the deformable configs add to their baselines.
custom_hooks = [dict(type="ReceptiveFieldHook"), dict(type="OffsetStatsHook")]

# The paper's layers: the three 3×3 convolutions of a ResNet-50's or ResNet-101's conv5.
deformable_conv5 = dict(
    type="Deformable", base_type="ResNet", deform=dict(layers=["layer4"], deform_groups=4)
)
# The last three convolutions of a ResNet-18.
deformable_r18 = dict(
    type="Deformable", base_type="ResNet", deform=dict(layers=["layer4.0.conv2", "layer4.1"])
)
