"""Small pieces of source, before and after."""

import ast
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kerasish.migrate import names, table
from tests.migrate.support import migrate

IMPORTS = [
    ("import keras", "import kerasish as keras"),
    ("import os, keras  # both", "import os, kerasish as keras  # both"),
    ("import keras.layers", "import kerasish as keras"),
    ("import keras.backend as K", "from kerasish import backend as K"),
    ("from tensorflow import keras", "import kerasish as keras"),
    ("import tensorflow.keras as tk", "import kerasish as tk"),
    ("from tensorflow.python.keras.layers.core import Dense", "from kerasish.layers import Dense"),
    ("from keras.utils import np_utils", "from kerasish import utils as np_utils"),
    ("from keras.engine.topology import Layer", "from kerasish import Layer"),
    ("from keras.optimizers import adam", "from kerasish.optimizers import Adam as adam"),
    (
        "from keras.models import Model, Input",
        "from kerasish.models import Model\nfrom kerasish.layers import Input",
    ),
    (
        "from keras.layers import (Dense,  # one\n  LSTM)",
        "from kerasish.layers import (Dense,  # one\n  LSTM)",
    ),
    ("from keras.layers import (Dense,  # one\n  Highway)", "# one\nfrom kerasish.layers import Dense"),
    ("if 1:\n\tfrom keras.layers import Highway  # old", "if 1:\n\t# old\n\tpass"),
    ("try: import keras; import tensorflow\nexcept: pass", "try: import kerasish as keras\nexcept: pass"),
    ("from keras.layers import *\nDense(input())", "from kerasish.layers import Dense\nDense(input())"),
    ("from keras.layers import *\nK.mean(1)", "from kerasish import backend as K\nK.mean(1)"),
    ("import tensorflow as tf\ntf.keras.Input((1,))", "import kerasish as keras\nkeras.Input((1,))"),
    (
        "import tensorflow as tf\nkeras = 1\ntf.keras.Input((1,))",
        "import kerasish as keras_\nkeras = 1\nkeras_.Input((1,))",
    ),
    (
        '#!/bin/python\n"""Doc."""\ndef f():\n    import tensorflow as tf\n    return tf.keras.Model\nimport os',
        '#!/bin/python\n"""Doc."""\nimport kerasish as keras\ndef f():\n    return keras.Model\nimport os',
    ),
]
# These follow `import keras`.
CALLS = [
    ("keras.utils.np_utils.to_categorical(y, nb_classes=3)", "keras.utils.to_categorical(y, num_classes=3)"),
    (
        "keras.layers.Dense(output_dim = 3, init='one')",
        "keras.layers.Dense(units = 3, kernel_initializer='one')",
    ),
    ("keras.layers.Embedding(5, output_dim=3)", "keras.layers.Embedding(5, output_dim=3)"),
    ("keras.layers.Conv2D(8, 3, 5, border_mode='same')", "keras.layers.Conv2D(8, (3, 5), padding='same')"),
    ("keras.layers.Conv2D(8, 3, (2, 2))", "keras.layers.Conv2D(8, 3, (2, 2))"),
    ("keras.layers.Conv2D(8, 3, 2, padding='same')", "keras.layers.Conv2D(8, 3, 2, padding='same')"),
    ("keras.layers.Conv2D(8, nb_row=3, nb_col=1)", "keras.layers.Conv2D(8, kernel_size=(3, 1))"),
    ("keras.layers.MaxPool2D(dim_ordering='th')", "keras.layers.MaxPool2D(data_format='channels_first')"),
    ("keras.layers.CuDNNLSTM(2, input_dim=3, input_length=4)", "keras.layers.LSTM(2, input_shape=(4, 3))"),
    (
        "keras.layers.GRU(2,  # a\n  implementation=1,  # b\n  name='g')",
        "keras.layers.GRU(2,  # a\n  # b\n  name='g')",
    ),
    ("keras.layers.GRU(\n  2,\n  implementation=1,\n)", "keras.layers.GRU(\n  2,\n)"),
    ("keras.layers.merge([a, b], mode='concat', concat_axis=1)", "keras.layers.concatenate([a, b], axis=1)"),
    (
        "keras.layers.merge([a, b], mode=lambda x: x[0])",
        "keras.layers.Lambda(function=lambda x: x[0])([a, b])",
    ),
    ("keras.optimizers.Adam(lr=1, decay=0.0, epsilon=None)", "keras.optimizers.Adam(learning_rate=1)"),
    ("keras.optimizers.SGD(1, 0.9, 0, True)", "keras.optimizers.SGD(1, momentum=0.9, nesterov=True)"),
    (
        "n = 2 * x.shape[1]; keras.Input(n), keras.Input(s)",
        "n = 2 * x.shape[1]; keras.Input((n,)), keras.Input(s)",
    ),
    ("m.fit(x, epochs=1, class_weight='auto'), m.get_output_at(0)", "m.fit(x, epochs=1), m.output"),
    (
        "keras.layers.Conv2D(8, 3, 3, border_mode='same'); keras.optimizers.SGD(learning_rate=1)",
        "keras.layers.Conv2D(8, (3, 3), padding='same'); keras.optimizers.SGD(learning_rate=1)",
    ),
    ("keras.losses.Huber(reduction=keras.losses.Reduction.SUM)", 'keras.losses.Huber(reduction="sum")'),
    ("m.load_weights('a.keras').expect_partial()", "m.load_weights('a.keras')"),
    (
        "m.compile(metrics=['accuracy']); [h.history[key] for key in ('acc', 'loss')]",
        "m.compile(metrics=['acc']); [h.history[key] for key in ('acc', 'loss')]",
    ),
    ("keras.optimizers.Adadelta()", "keras.optimizers.Adadelta(learning_rate=1.0)"),
    ("keras.regularizers.l1_l2(0.1)", "keras.regularizers.l1_l2(0.1, l2=0.01)"),
    ("keras.callbacks.TensorBoard('x', write_graph=True)", "keras.callbacks.TensorBoard('x')"),
    ("keras.backend.set_image_dim_ordering('th')", 'keras.config.set_image_data_format("channels_first")'),
    ("partial(keras.layers.LeakyReLU, alpha=1)", "partial(keras.layers.LeakyReLU, negative_slope=1)"),
    ("m.fit_generator(g, 5, 2, workers=4)", "m.fit(g, steps_per_epoch=5, epochs=2)"),
    ("m.predict_generator(generator=g, steps=1)", "m.predict(x=g, steps=1)"),
    ("m.compile('sgd', 'logcosh', ['acc'])", "m.compile('sgd', 'log_cosh', metrics=['acc'])"),
    ("print(m.optimizer.lr, args.lr)", "print(m.optimizer.learning_rate, args.lr)"),
    ("m.layers[0].output_shape, m.output_shape", "m.layers[0].output.shape, m.output_shape"),
    ("m.save('a.h5'); copy('a.h5', d)", "m.save('a.keras'); copy('a.keras', d)"),
    ("m.save_weights('gen'); print('gen')", "m.save_weights('gen.weights.h5'); print('gen')"),
    ("keras.models.save_model(m, 'a.h5')", "keras.models.save_model(m, 'a.keras')"),
    ("keras.utils.to_categorical(y, dtype='int8')", "keras.utils.to_categorical(y).astype('int8')"),
    ("keras.initializations.normal(s, scale=0.1)", "keras.initializers.RandomNormal(stddev=0.1)(s)"),
    (
        "keras.layers.Dense(1, init=lambda shape, name: 0)",
        "keras.layers.Dense(1, kernel_initializer=lambda shape, name=None, dtype=None: 0)",
    ),
    ("keras.layers.Deconvolution2D(8, 3, 3, shape)", "keras.layers.Conv2DTranspose(8, (3, 3))"),
    ("keras.layers.merge([a, b], mode='cos')", "keras.layers.dot([a, b], axes=-1, normalize=True)"),
    ("m.fit(x, validation_split=0.1, validation_data=(a, b))", "m.fit(x, validation_data=(a, b))"),
    ("self.add_weight('w', (2,))", "self.add_weight(name='w', shape=(2,))"),
    ("y.numpy(), (x.get_shape()).as_list()", "keras.ops.convert_to_numpy(y), list((x.shape))"),
    ("g = d.flow(x); g.next(), own.next()", "g = d.flow(x); next(g), own.next()"),
    ("m.fit(x, epochs=1).history['lr']", "m.fit(x, epochs=1).history['learning_rate']"),
    ("L = keras.layers; L.Dense(output_dim=3)", "L = keras.layers; L.Dense(units=3)"),
    (
        "SVG(keras.utils.model_to_dot(m, True).create(format='svg'))",
        "keras.utils.plot_model(m, show_shapes=True)",
    ),
    (
        "class A(keras.layers.LeakyReLU):\n def __init__(self): super().__init__(alpha=1)",
        "class A(keras.layers.LeakyReLU):\n def __init__(self): super().__init__(negative_slope=1)",
    ),
    (
        "m.compile(metrics=['accuracy']); h.history['val_acc']",
        "m.compile(metrics=['acc']); h.history['val_acc']",
    ),
    (
        "m.compile(metrics=['acc']); h.history['acc'], h.history['val_accuracy'], own['acc']",
        "m.compile(metrics=['accuracy']); h.history['accuracy'], h.history['val_accuracy'], own['acc']",
    ),
]
UNTOUCHED = [
    "image.save('a.png'); np.save('a.h5', x); forest.predict_proba(x); search.fit(x, workers=2)",
    "def f(keras): return keras.np_utils",
    "class A:\n    def predict_classes(self): pass\nA().predict_classes()",
    "text = 'from keras import lr='  # keras.utils.np_utils",
    "def f(x):\n    x -= 1",
    "keras.layers.Rescaling(2); keras.layers.Conv2D(8, 3, 2)",
    "m.compile(metrics=['accuracy']); [plot(h.history[key], 'acc') for key in ('accuracy', 'loss')]",
    "keras.ops.sum(x); keras.optimizers.Adadelta(); keras.layers.Conv2D(8, 3, 2); m.save_weights(path)",
]


@pytest.mark.parametrize(("old", "new"), IMPORTS)
def test_imports(old, new):
    assert migrate(old + "\n")[0] == new + "\n"


@pytest.mark.parametrize(("old", "new"), [*CALLS, *zip(UNTOUCHED, UNTOUCHED, strict=True)])
def test_expressions(old, new):
    source, notes = migrate(f"import keras\n{old}\n")
    assert source == f"import kerasish as keras\n{new}\n"
    assert not any(note.left for note in notes)


@pytest.mark.parametrize(
    ("imports", "era", "is_pinned"),
    [
        ("import keras", None, True),
        ("from tensorflow import keras", None, False),
        ("import keras", "3", False),
    ],
)
def test_old_defaults_are_written_out_for_standalone_keras_only(imports, era, is_pinned):
    source, notes = migrate(f"{imports}\nm.compile(optimizer='adagrad')", era)
    assert (
        ("Adagrad(learning_rate=0.01, initial_accumulator_value=0.0)" in source) == is_pinned == bool(notes)
    )


def test_programs_without_keras_stay_as_they_are():
    for source in (
        "import tensorflow as tf\ntf.random.set_seed(1)\n",
        "import kerasish as keras\nkeras.optimizers.Adadelta()\nm.compile(metrics=['accuracy'])\nm.save(path)\n",
    ):
        assert migrate(source) == (source, [])


def test_what_is_left_is_listed_by_line_also_on_a_second_run():
    source, notes = migrate("""\
        import tensorflow as tf
        import keras_tuner
        from keras.layers import Highway
        Highway()
        tf.keras.layers.BatchNormalization(renorm=True)
        sess = tf.Session()
        sess.run(x)
        tf.keras.utils.multi_gpu_model(m)
        """)
    words = {2: "keras_tuner", 3: "Highway", 5: "renorm", 6: "tf.Session", 8: "DistributedDataParallel"}
    assert [(note.line, note.left, words[note.line] in note.text) for note in notes] == [
        (line, True, True) for line in words
    ]
    assert "import tensorflow as tf" in source
    assert {note.text for note in migrate(source)[1]} == {note.text for note in notes}


@pytest.mark.parametrize(
    ("source", "word"),
    [
        ("m = keras.Model(a, b)\nm.layers.pop()", "removes nothing"),
        ("from keras.layers import *\nHighway()", "no `Highway`"),
        ("m.optimizer.lr = 1\nkeras.optimizers.SGD(decay=0.1)", "Dropped `decay=0.1`"),
        ("class A(keras.callbacks.Callback):\n def f(self): self.validation_data", "constructor"),
        ("class A(keras.Model):\n def __init__(self): self.add_loss(z)", "add_loss"),
        ("layer = 1\nlayer = keras.layers.LSTM(1, batch_input_shape=s)", "keras.Input(batch_shape=s)"),
        ("\nkeras.callbacks.ModelCheckpoint('a.h5', save_weights_only=flag)", "must end in"),
        ("\nkeras.layers.merge([a, b], mode=how)", "Write this merge"),
        ("\nm.fit(g, epochs=1, nb_val_samples=9)", "counted samples"),
        ("\nfrom tensorflow.nn import *", "TensorFlow's own"),
        ("class A(keras.optimizers.Optimizer):\n def get_updates(self): pass", "update_step"),
    ],
)
def test_what_cannot_be_translated_says_what_to_do(source, word):
    _, [note] = migrate(f"import keras\n{source}")
    assert (note.line, note.left) == (3, True) and word in note.text


@pytest.mark.parametrize(
    ("source", "word"),
    [
        ("keras.layers.Conv2DTranspose(8, 3, 2)", "sides of the kernel"),
        ("keras.activations.hard_sigmoid", "slope"),
        ("keras.optimizers.RMSprop(epsilon=0.1)", "under the root"),
        ("keras.layers.RandomFlip()", "training=True"),
        ("m.save_weights('a'); m.save_weights('a.h5')", "overwrite what was saved as 'a'"),
        ("keras.layers.Conv2D(8, 3, input_shape=(3, 32, 32))", "channels_first"),
        ("keras.layers.GRU(2); m.load_weights('a.h5')", "reset_after=False"),
        ("m.save_weights('a.h5'); m.load_weights('a.h5', by_name=True)", "match by position"),
        ("keras.callbacks.EarlyStopping(monitor='val_acc')", "only if the model is compiled"),
        ("keras.wrappers.scikit_learn.KerasClassifier(f, nb_epoch=3)", "trained for one epoch"),
        ("import tensorflow as tf\nwith tf.device('/cpu:0'): pass", "no longer picks the CPU"),
        ("import tensorflow as tf\nfor i in r: tf.random.set_seed(i)", "each time that it runs"),
    ],
)
def test_a_change_of_meaning_is_reported(source, word):
    assert any(word in note.text for note in migrate(f"import keras\n{source}")[1])


def test_decay_is_not_dropped_silently_beside_a_callback_that_sets_the_rate():
    _, [note] = migrate(
        "import keras\nkeras.optimizers.SGD(lr=1, decay=0.5)\nkeras.callbacks.ReduceLROnPlateau()"
    )
    assert note.left and "decay=0.5" in note.text


def test_the_table_leads_only_to_what_exists():
    paths = [f"{module}.{new}".lstrip(".") for module, row in table.RENAMED.items() for new in row.values()]
    templates = " ".join([*table.VALUES.values(), *table.CALLS.values()])
    assert [
        path for path in paths + re.findall(r"{keras}\.([\w.]+)", templates) if names.is_missing(path)
    ] == []


@given(st.permutations(["name='a'", "implementation=2", "dropout_W=0.1", "consume_less='cpu'"]), st.data())
def test_any_layout_keeps_its_comments_and_other_arguments(arguments, data):
    gaps = [data.draw(st.sampled_from(["", " ", "\n  ", f"  # c{n}\n  ", f"\n# c{n}\n"])) for n in range(9)]
    inside = ",".join(gaps[2 * n] + one + gaps[2 * n + 1] for n, one in enumerate(arguments))
    old = f"import keras\nkeras.layers.LSTM({inside}{data.draw(st.sampled_from(['', ',' + gaps[8]]))})\n"
    new, _ = migrate(old)
    assert re.findall(r"# c\d", new) == re.findall(r"# c\d", old)
    assert {keyword.arg for keyword in ast.parse(new).body[1].value.keywords} == {"name", "dropout"}


def test_samples_become_steps_by_the_batch_size_of_a_flow():
    source, _ = migrate("import keras\nm.fit_generator(d.flow(x, y, 8), samples_per_epoch=n + 1)\n")
    assert source.endswith("m.fit(d.flow(x, y, 8), steps_per_epoch=math.ceil((n + 1) / 8))\n")
