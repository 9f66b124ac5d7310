"""A short ResNet in the classic manner: layers in lists and closures, and no `forward`."""

from singa import autograd


class Bottleneck(autograd.Layer):
    def __init__(self, inplanes, planes, stride=1, downsample=None):
        self.downsample = downsample
        super().__init__()
        self.conv1 = autograd.Conv2d(inplanes, planes, kernel_size=1, bias=False)
        self.conv2 = autograd.Conv2d(planes, planes, 3, stride=stride, padding=1, bias=False)
        self.conv3 = autograd.Conv2d(planes, planes * 4, kernel_size=1, bias=False)
        self.norms = [autograd.BatchNorm2d(n) for n in (planes, planes, planes * 4)]

    def __call__(self, x):
        out = autograd.relu(self.norms[0](self.conv1(x)))
        out = autograd.relu(self.norms[1](self.conv2(out)))
        out = self.norms[2](self.conv3(out))
        return autograd.relu(autograd.add(out, self.downsample(x) if self.downsample else x))


class ResNet(autograd.Layer):
    """For 16x16 images."""

    def __init__(self, num_classes):
        super().__init__()
        self.conv1 = autograd.Conv2d(3, 8, kernel_size=7, stride=2, padding=3, bias=False)
        self.bn1 = autograd.BatchNorm2d(8)
        self.maxpool = autograd.MaxPool2d(kernel_size=3, stride=2, padding=1)
        conv, bn = autograd.Conv2d(8, 16, 1, stride=2, bias=False), autograd.BatchNorm2d(16)
        self.blocks = [Bottleneck(8, 4, 2, lambda x: bn(conv(x))), Bottleneck(16, 4)]
        self.avgpool = autograd.AvgPool2d(2, stride=1)
        self.fc = autograd.Linear(16, num_classes)

    def __call__(self, x):
        x = self.maxpool(autograd.relu(self.bn1(self.conv1(x))))
        for block in self.blocks:
            x = block(x)
        return self.fc(autograd.flatten(self.avgpool(x)))
