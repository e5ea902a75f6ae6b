"""Well-known networks, built from kerasish's own layers."""

from kerasish.applications import imagenet_utils, mobilenet_v2, resnet, resnet50, vgg16
from kerasish.applications.early import AlexNet, LeNet5
from kerasish.applications.gpt2 import GPT2
from kerasish.applications.mobilenet_v2 import MobileNetV2
from kerasish.applications.resnet import ResNet18, ResNet50
from kerasish.applications.vgg16 import VGG16
