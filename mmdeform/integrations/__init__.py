"""Run other projects' deformable layers on mmdeform's kernels.

`replacement` replaces the operators of a model. `registration` supplies compiled extensions.
"""
