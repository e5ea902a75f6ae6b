"""Put a new head on a pretrained torch module, train it, then fine-tune the module's last stage too.

The module is microsoft/resnet-50 from the Hugging Face hub (100 MB). This needs `pip install transformers`.
"""

import torch

import kerasish
from kerasish import layers, ops
from kerasish.applications.imagenet_utils import preprocess_input


def pretrained():
    import transformers

    return transformers.ResNetModel.from_pretrained("microsoft/resnet-50")


def main(make_backbone=pretrained, rows=2000, test_rows=1000, side=64, epochs=3):
    kerasish.utils.set_random_seed(0)
    (x, y), (x_test, y_test) = kerasish.datasets.fashion_mnist.load_sample()
    backbone = make_backbone()
    backbone.trainable = False  # Its batch statistics are then frozen too.

    images = kerasish.Input((28, 28, 1))
    colour = ops.repeat(layers.Resizing(side, side)(images), 3, axis=-1)
    pixels = layers.Permute((3, 1, 2))(preprocess_input(colour, mode="torch"))  # torch has channels first.
    features = layers.Flatten()(backbone(pixels).pooler_output)
    model = kerasish.Model(images, layers.Dense(10, "softmax")(layers.Dropout(0.2)(features)))

    def train(stage, rate):
        model.compile(kerasish.optimizers.Adam(rate), "sparse_categorical_crossentropy", metrics=["accuracy"])
        model.fit(x[:rows], y[:rows], epochs=epochs)
        _, accuracy = model.evaluate(x_test[:test_rows], y_test[:test_rows], verbose=0)
        trained = sum(weight.numel() for weight in model.trainable_weights)
        print(f"{stage}: {trained:,} trainable weights, test accuracy {accuracy:.1%} from {rows:,} images")
        return accuracy

    frozen = train("New head", 1e-3)
    backbone.trainable = True
    # Batch statistics of the new images would undo what the head has learnt, so those layers stay frozen.
    norms = [part for part in backbone.modules() if isinstance(part, torch.nn.BatchNorm2d)]
    for part in (backbone.embedder, *backbone.encoder.stages[:-1], *norms):
        part.trainable = False
    return frozen, train("Fine-tuned", 1e-4)


if __name__ == "__main__":
    main()
