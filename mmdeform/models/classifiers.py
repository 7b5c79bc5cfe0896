"""torchvision's classifiers, made fully convolutional (Long et al. 2015, section 4.1)."""

import torch
import torchvision
from mmdet.registry import MODELS
from mmdet.utils import OptMultiConfig
from mmengine.model import BaseModule
from torch import Tensor, nn
from torch.nn.functional import pad

from ..nn.common import StateDict
from .feature_grid import FeatureGrid

# Smaller inputs are padded to this size, for the unpadded pooling of AlexNet and GoogLeNet.
_MIN_INPUT_SIZE = 64
_TIMM_TO_TORCHVISION = {
    "pre_logits.fc1": "classifier.0",
    "pre_logits.fc2": "classifier.3",
    "head.fc": "classifier.6",
}


def freeze_batch_norm_statistics(module: nn.Module) -> None:
    """Put every BatchNorm layer of `module` in evaluation mode."""
    for layer in module.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.eval()


def _pad_to_min_size(image: Tensor) -> Tensor:
    bottom, right = (torch.sym_max(0, _MIN_INPUT_SIZE - size) for size in image.shape[2:])
    return pad(image, (0, right, 0, bottom))  # type: ignore[arg-type]


def _convert_to_conv(linear: nn.Linear, kernel_size: int) -> nn.Conv2d:
    """Return a convolution that has the weights of `linear`, reshaped to `kernel_size`."""
    shape = linear.out_features, linear.in_features // kernel_size**2, kernel_size, kernel_size
    conv = nn.Conv2d(shape[1], shape[0], kernel_size, device="meta")
    conv.weight, conv.bias = nn.Parameter(linear.weight.detach().view(shape)), linear.bias
    return conv


class _ConvolutionalClassifier(BaseModule):
    """The base class of classifiers that return feature maps at strides 8, 16 and 32.

    If `with_logits` is true, the last output is a map of ImageNet logits.
    """

    grids: list[FeatureGrid]

    def __init__(self, with_logits: bool = False, init_cfg: OptMultiConfig = None) -> None:
        super().__init__(init_cfg)
        self.with_logits = with_logits
        self._init_layers()

    def _init_layers(self) -> None:
        raise NotImplementedError

    def adapt_weights(self, state: StateDict) -> None:
        """Rename timm's keys in `state` to torchvision's, and reshape matrices into filters."""
        model_state = self.state_dict()
        for key in list(state):
            layer, _, parameter = key.rpartition(".")
            name = f"{_TIMM_TO_TORCHVISION.get(layer, layer)}.{parameter}"
            if name in model_state and model_state[name].numel() == state[key].numel():
                state[name] = state.pop(key).reshape(model_state[name].shape)


class _SequentialClassifier(_ConvolutionalClassifier):
    """The base class of fully convolutional VGG and AlexNet.

    The input of fc6 is padded by 3, instead of padding the image by 100 pixels as in the paper.

    On a 224×224 image, location (3, 3) of the last feature map equals the classifier's output.
    """

    model_name: str
    fc6_kernel_size: int
    skip_indices: tuple[int, int]

    def _init_layers(self) -> None:
        source = torchvision.models.get_model(self.model_name)
        self.features = source.features
        self.classifier = source.classifier[: None if self.with_logits else -1]
        for layer in self.features:
            if isinstance(layer, nn.MaxPool2d):
                layer.ceil_mode = True  # Otherwise the last rows and columns are dropped.
        kernel_size = self.fc6_kernel_size
        for index, layer in enumerate(self.classifier):
            if isinstance(layer, nn.Linear):
                self.classifier[index], kernel_size = _convert_to_conv(layer, kernel_size), 1

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        x, skips = _pad_to_min_size(image), []
        for index, layer in enumerate(self.features):
            x = layer(x)
            if index in self.skip_indices:
                skips.append(x)
        # With fc6's own padding, oneDNN is ten times slower on an input smaller than the kernel.
        x = pad(x, [self.fc6_kernel_size // 2] * 4)
        for layer in self.classifier:
            x, previous = layer(x), x
        return (*skips, previous, x) if self.with_logits else (*skips, x)


@MODELS.register_module()
class FCNVGG16(_SequentialClassifier):
    """VGG-16, with skip connections from pool3 and pool4."""

    model_name, fc6_kernel_size, skip_indices = "vgg16", 7, (16, 23)
    grids = [FeatureGrid(256, 8, 3.5), FeatureGrid(512, 16, 7.5), FeatureGrid(4096, 32, 15.5)]


@MODELS.register_module()
class FCNAlexNet(_SequentialClassifier):
    """AlexNet, with skip connections from conv2 and conv5."""

    model_name, fc6_kernel_size, skip_indices = "alexnet", 6, (4, 11)
    grids = [FeatureGrid(192, 8, 7), FeatureGrid(256, 16, 15), FeatureGrid(4096, 32, 15)]


@MODELS.register_module()
class FCNGoogLeNet(_ConvolutionalClassifier):
    """GoogLeNet without the final average pooling, and with frozen BatchNorm statistics."""

    grids = [FeatureGrid(480, 8, 6), FeatureGrid(832, 16, 14), FeatureGrid(1024, 32, 22)]
    transform_input = True  # torchvision's weights expect pixels scaled to [-1, 1].

    def _init_layers(self) -> None:
        source = torchvision.models.GoogLeNet(aux_logits=False, init_weights=False)
        for name, layer in source.named_children():
            if name.startswith(("conv", "maxpool", "inception")):
                self.add_module(name, layer)
        if self.with_logits:
            self.fc = _convert_to_conv(source.fc, kernel_size=1)

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        x = torchvision.models.GoogLeNet._transform_input(self, _pad_to_min_size(image))
        outputs = []
        for name, layer in self.named_children():
            x = layer(x)
            if name in ("inception3b", "inception4e", "inception5b", "fc"):
                outputs.append(x)
        return tuple(outputs)

    def train(self, mode: bool = True) -> "FCNGoogLeNet":
        super().train(mode)
        freeze_batch_norm_statistics(self)
        return self
