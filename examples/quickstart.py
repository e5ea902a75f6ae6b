"""Train a small network on the Fashion-MNIST sample that ships with kerasish."""

from kerasish.datasets import fashion_mnist
from kerasish.gradients import check_gradients
from kerasish.layers import Activation, Dense
from kerasish.models import Sequential

(x_train, y_train), (x_test, y_test) = fashion_mnist.load_sample()
x_train = x_train.reshape(-1, 784).astype("float32") / 255
x_test = x_test.reshape(-1, 784).astype("float32") / 255

model = Sequential()
model.add(Dense(32, input_dim=784))
model.add(Activation("sigmoid"))
model.add(Dense(10))
model.add(Activation("softmax"))
model.summary()

model.compile(optimizer="adam", loss="sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(x_train, y_train, epochs=15, validation_split=0.1)

loss, accuracy = model.evaluate(x_test, y_test, verbose=0)
print(f"Test accuracy after training on a sample of {len(x_train):,} images: {accuracy:.1%}")
print(check_gradients(model, x_test, y_test))
