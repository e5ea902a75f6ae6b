"""Every old spelling that `migrate` knows. Paths are below `keras`, unless they start with `tensorflow`."""

# Whose defaults a program expects: standalone Keras up to 2.3, tensorflow.keras, or Keras 3.
ERAS = ("2", "tf", "3")
# What came after Keras 2.3, so that a program which calls it is no older.
LATER = (
    r"layers\.(Random\w+|\w*Attention|\w+Lookup|(Layer|Group|Unit)?Normalization|Rescaling|Resizing"
    r"|CenterCrop|TextVectorization|CategoryEncoding)|optimizers\.(AdamW|schedules\..*)"
    r"|utils\.(set_random_seed|\w+_dataset_from_\w+|PyDataset)|mixed_precision\..*"
)

# Modules and names ------------------------------------------------------------------------------------------

ROOTS = {
    "tensorflow.compat.v1": "tensorflow",
    "tensorflow.compat.v2": "tensorflow",
    "tensorflow.contrib.keras.api.keras": "keras",
    "tensorflow.contrib.keras.python.keras": "keras",
    "tensorflow.contrib.keras": "keras",
    "tensorflow.python.keras": "keras",
    "tensorflow.keras": "keras",
    "tensorflow.initializers": "keras.initializers",
    "tensorflow.losses": "keras.losses",
    "tensorflow.metrics": "keras.metrics",
    "tensorflow.optimizers": "keras.optimizers",
    "tf_keras": "keras",
    "keras_preprocessing": "keras.preprocessing",
    "keras_applications": "keras.applications",
    "keras.api": "keras",
    "keras.src": "keras",
    "keras._tf_keras.keras": "keras",
}

# Packages that are built on real Keras or TensorFlow, and so cannot work with a kerasish model.
DEPENDENTS = """autokeras hyperas keras_contrib keras_cv keras_hub keras_nlp keras_tuner kerastuner scikeras
    segmentation_models tensorflow_addons tensorflow_hub tensorflow_probability theano""".split()

# Submodules whose contents now stand in their parent.
SUBMODULES = {
    "": "engine legacy",
    "layers": """advanced_activations convolutional convolutional_recurrent core cudnn_recurrent embeddings
        experimental local merge merging noise normalization normalization_v2 pooling preprocessing
        recurrent recurrent_v2 regularization reshaping rnn wrappers batch_normalization""",
    "utils": """conv_utils data_utils generic_utils image_utils io_utils layer_utils multi_gpu_utils np_utils
        vis_utils visualize_util all_utils""",
    "optimizers": """experimental legacy adadelta_v2 adagrad_v2 adam_v2 adamax_v2 nadam_v2 rmsprop_v2
        gradient_descent_v2""",
    "backend": "common tensorflow_backend theano_backend",
    "callbacks": "callbacks tensorboard_v1 tensorboard_v2",
}
ENGINE_MODULES = "base_layer input_layer input_spec network saving sequential topology training".split()

# Where to look for a name that is no longer where it was.
HOMES = """layers models utils callbacks optimizers optimizers.schedules preprocessing.image
    preprocessing.sequence preprocessing.text""".split()

_SHORT_LOSSES = {
    "mse": "mean_squared_error",
    "mae": "mean_absolute_error",
    "mape": "mean_absolute_percentage_error",
    "msle": "mean_squared_logarithmic_error",
    "kld": "kl_divergence",
}
_SHORT = _SHORT_LOSSES | {short.upper(): name for short, name in _SHORT_LOSSES.items()}
OLD_METRICS = {"kullback_leibler_divergence": "kl_divergence", "logcosh": "log_cosh", "huber_loss": "huber"}
OLD_LOSSES = OLD_METRICS | {"cosine_proximity": "cosine_similarity", "cosine": "cosine_similarity"}

# For each module, its old names and their new ones.
RENAMED = {
    "": {
        "objectives": "losses",
        "initializations": "initializers",
        "optimizer_v1": "optimizers",
        "optimizer_v2": "optimizers",
        "Network": "Model",
        "Container": "Model",
    },
    "layers": {
        "AtrousConv1D": "Conv1D",
        "AtrousConv2D": "Conv2D",
        "AtrousConvolution1D": "Conv1D",
        "AtrousConvolution2D": "Conv2D",
        "CuDNNGRU": "GRU",
        "CuDNNLSTM": "LSTM",
        "Deconv2D": "Conv2DTranspose",
        "Deconv3D": "Conv3DTranspose",
        "Deconvolution2D": "Conv2DTranspose",
        "Deconvolution3D": "Conv3DTranspose",
    },
    "optimizers": {
        name.lower(): name for name in ("SGD", "RMSprop", "Adagrad", "Adadelta", "Adam", "Adamax", "Nadam")
    },
    "losses": _SHORT | OLD_LOSSES,
    "metrics": _SHORT | OLD_METRICS,
    "constraints": {"maxnorm": "max_norm", "nonneg": "non_neg", "unitnorm": "unit_norm"},
    "regularizers": {"l1l2": "l1_l2", "activity_l1": "l1", "activity_l2": "l2", "activity_l1l2": "l1_l2"},
    "initializers": {
        "normal": "RandomNormal",
        "uniform": "RandomUniform",
        "zero": "Zeros",
        "one": "Ones",
    },
    "utils": {"plot": "plot_model", "CustomObjectScope": "custom_object_scope"},
    "callbacks": {"BaseLogger": "Callback"},
}

# What Keras 2's `from keras.layers import *` brought along.
LEAKED_BY_STAR = {
    "K": "keras.backend",
    "np": "numpy",
    **{name: f"keras.{name}" for name in ("activations", "constraints", "initializers", "regularizers")},
}

# Names that a function or class in helpers.py takes over.
HELPERS = {
    "wrappers.scikit_learn.KerasClassifier": "KerasClassifier",
    "wrappers.scikit_learn.KerasRegressor": "KerasRegressor",
    "slice_X": "slice_rows",
}

# Code to put in place of a name. `{keras}`, `{torch}` and so on stand for those modules.
VALUES = {
    "tensorflow.__version__": "{keras}.__version__",
    "tensorflow.VERSION": "{keras}.__version__",
    "tensorflow.version.VERSION": "{keras}.__version__",
    "tensorflow.newaxis": "None",
    "tensorflow.random.set_seed": "{keras}.utils.set_random_seed",
    "tensorflow.random.set_random_seed": "{keras}.utils.set_random_seed",
    "tensorflow.set_random_seed": "{keras}.utils.set_random_seed",
    "tensorflow.reset_default_graph": "{keras}.utils.clear_session",
    "tensorflow.train.AdamOptimizer": "{keras}.optimizers.Adam",
    "tensorflow.train.GradientDescentOptimizer": "{keras}.optimizers.SGD",
    **{
        f"tensorflow.{name}": f'"{name}"'
        for name in "bool float16 float32 float64 int8 int16 int32 int64 string uint8".split()
    },
    **{
        f"tensorflow.nn.{name}": f"{{keras}}.activations.{name}"
        for name in "elu leaky_relu relu relu6 selu sigmoid silu softmax softplus softsign swish tanh".split()
    },
    "tensorflow.sigmoid": "{keras}.activations.sigmoid",
    "tensorflow.tanh": "{keras}.activations.tanh",
    "losses.Reduction.AUTO": '"sum_over_batch_size"',
    **{f"losses.Reduction.{name.upper()}": f'"{name}"' for name in ("none", "sum", "sum_over_batch_size")},
}

# Code to put in place of a whole call. `{0}` is its first argument.
_GPUS = '[f"cuda:{{index}}" for index in range({torch}.cuda.device_count())]'
CALLS = {
    "backend.image_dim_ordering": '("th" if {keras}.config.image_data_format() == "channels_first" else "tf")',
    "backend.set_image_dim_ordering": '{keras}.config.set_image_data_format({{"th": "channels_first", '
    '"tf": "channels_last"}}[{0}])',
    "backend._get_available_gpus": _GPUS,
    "tensorflow.config.list_physical_devices": _GPUS,
    "tensorflow.config.list_logical_devices": _GPUS,
    "tensorflow.config.experimental.list_physical_devices": _GPUS,
    "tensorflow.config.experimental.list_logical_devices": _GPUS,
    "tensorflow.python.client.device_lib.list_local_devices": _GPUS,
    "tensorflow.config.experimental.enable_op_determinism": "{torch}.use_deterministic_algorithms(True, "
    "warn_only=True)",
    "tensorflow.config.threading.set_intra_op_parallelism_threads": "{torch}.set_num_threads({0})",
    "tensorflow.device": "{contextlib}.nullcontext()",
    "tensorflow.executing_eagerly": "True",
    "tensorflow.test.gpu_device_name": '("/device:GPU:0" if {torch}.cuda.is_available() else "")',
    "tensorflow.test.is_built_with_cuda": "{torch}.backends.cuda.is_built()",
    "tensorflow.test.is_gpu_available": "{torch}.cuda.is_available()",
}

# Calls that only set TensorFlow or Keras up. A statement that consists of one is removed.
SET_UP = """
    backend.set_session config.disable_traceback_filtering config.enable_traceback_filtering
    config.disable_interactive_logging utils.disable_interactive_logging tensorflow.autograph.set_verbosity
    tensorflow.config.experimental.set_memory_growth tensorflow.config.experimental.set_visible_devices
    tensorflow.config.experimental.set_virtual_device_configuration tensorflow.config.optimizer.set_jit
    tensorflow.config.set_logical_device_configuration tensorflow.config.set_visible_devices
    tensorflow.config.set_soft_device_placement tensorflow.config.run_functions_eagerly
    tensorflow.config.experimental_run_functions_eagerly tensorflow.debugging.set_log_device_placement
    tensorflow.config.threading.set_inter_op_parallelism_threads tensorflow.disable_eager_execution
    tensorflow.enable_eager_execution tensorflow.disable_v2_behavior tensorflow.enable_v2_behavior
    tensorflow.get_logger tensorflow.logging.set_verbosity
    tensorflow.python.framework.ops.disable_eager_execution""".split()
# The same, unless the program goes on to use what they return.
SESSIONS = [f"tensorflow.{name}" for name in ("ConfigProto", "GPUOptions", "InteractiveSession", "Session")]

# What to do about a name or a method that has no translation.
ADVICE = {
    "backend.function": "make a `Model(inputs, outputs)` and call its `predict`",
    "backend.gradients": "use `kerasish.gradients` or `torch.autograd.grad`",
    "backend.learning_phase": "give `call` a `training` parameter",
    "backend.set_learning_phase": "pass `training=` when you call the model",
    "models.model_from_yaml": "use `model_from_json`",
    "utils.model_to_dot": "use `utils.plot_model`",
    "utils.multi_gpu_model": "use torch's DistributedDataParallel",
    "tensorflow.GradientTape": "call `loss.backward()` or `torch.autograd.grad`",
    "tensorflow.data": "`fit` takes the pipeline's `as_numpy_iterator()`",
    "tensorflow.function": "remove the decorator",
}
GONE_METHODS = {
    "add_metric": "keep a `metrics.Mean` as an attribute of the layer, and update it in `call`",
    "add_update": "call the weight's `assign`",
    "get_updates": "an optimizer now defines `update_step`",
    "get_input_at": "keep the tensor that you pass to the layer",
    "get_output_at": "keep the tensor that the layer returns",
    "to_yaml": "use `to_json`",
}
GONE_ATTRIBUTES = {
    "validation_data": "A callback is not given `validation_data`: pass the data to its constructor",
    "trainable_weights": "`trainable_weights` cannot be assigned: make each weight with `add_weight`",
}

# Keywords ---------------------------------------------------------------------------------------------------

# The keys of KEYWORDS and DROPPED are patterns for today's path, or for ".method".
_RECURRENT = r"layers\.(SimpleRNN|LSTM|GRU|ConvLSTM\dD)(Cell)?"
_LOOPS = r"\.(fit|evaluate|predict)"
KEYWORDS: dict[str, dict[str, str]] = {
    r"layers\..*": {
        "init": "kernel_initializer",
        "W_regularizer": "kernel_regularizer",
        "b_regularizer": "bias_regularizer",
        "W_constraint": "kernel_constraint",
        "b_constraint": "bias_constraint",
        "bias": "use_bias",
        "border_mode": "padding",
        "dim_ordering": "data_format",
        "nb_filter": "filters",
        "filter_length": "kernel_size",
        "subsample": "strides",
        "subsample_length": "strides",
        "atrous_rate": "dilation_rate",
        "pool_length": "pool_size",
        "stride": "strides",
    },
    r"layers\.Dense": {"output_dim": "units"},
    r"layers\.Embedding": {
        "init": "embeddings_initializer",
        "W_regularizer": "embeddings_regularizer",
        "W_constraint": "embeddings_constraint",
    },
    _RECURRENT: {
        "output_dim": "units",
        "inner_init": "recurrent_initializer",
        "inner_activation": "recurrent_activation",
        "U_regularizer": "recurrent_regularizer",
        "dropout_W": "dropout",
        "dropout_U": "recurrent_dropout",
    },
    r"layers\.\w*Dropout(\dD)?": {"p": "rate"},
    r"layers\.GaussianNoise": {"sigma": "stddev"},
    r"layers\.UpSampling1D": {"length": "size"},
    r"layers\.LeakyReLU": {"alpha": "negative_slope"},
    r"layers\.PReLU": {"init": "alpha_initializer"},
    r"layers\.BatchNormalization": {"beta_init": "beta_initializer", "gamma_init": "gamma_initializer"},
    r"layers\.InputLayer": {"input_shape": "shape", "batch_input_shape": "batch_shape"},
    r"(models\.)?Model": {"input": "inputs", "output": "outputs"},
    r"optimizers\.\w+": {"lr": "learning_rate"},
    r"activations\.(leaky_)?relu": {"alpha": "negative_slope"},
    r"regularizers\.l1": {"l": "l1"},
    r"regularizers\.l2": {"l": "l2"},
    r"constraints\.max_norm": {"m": "max_value"},
    r"callbacks\.ReduceLROnPlateau": {"epsilon": "min_delta"},
    r"datasets\.\w+\.load_data|.*\.Tokenizer": {"nb_words": "num_words"},
    r"utils\.to_categorical": {"nb_classes": "num_classes", "y": "x"},
    r"backend\.random_normal": {"std": "stddev"},
    r"backend\.random_uniform": {"low": "minval", "high": "maxval"},
    r".*\.(ImageDataGenerator|img_to_array|array_to_img)": {"dim_ordering": "data_format"},
    _LOOPS: {"generator": "x", "nb_epoch": "epochs"},
}

# Keywords that do not touch a result, and are dropped without a word.
DROPPED = {
    _RECURRENT: "implementation consume_less forget_bias_init",
    r"layers\.MultiHeadAttention": "flash_attention",
    r"layers\.BatchNormalization": "fused",
    r"optimizers\.\w+": "jit_compile",
    r"callbacks\.TensorBoard": "batch_size write_graph profile_batch write_steps_per_second",
    r"callbacks\.ModelCheckpoint|models\.(load|save)_model": "options save_format save_traces",
    r".*\.clear_session": "free_memory",
    _LOOPS: "workers use_multiprocessing max_queue_size max_q_size nb_worker pickle_safe show_accuracy",
    r"\.compile": "class_mode sample_weight_mode experimental_run_tf_function auto_scale_loss options",
    r"\.(save|save_weights)": "save_format save_traces options",
    r"\.(train|test|predict)_on_batch": "verbose accuracy",
    r"\.summary": "positions",
    r"\.add_loss": "inputs",
}

# Keywords that are dropped too: the values at which they did nothing, and what is lost otherwise.
_OFF = (0, False, None)
LOST: dict[str, dict[str, tuple[tuple[object, ...], str]]] = {
    r"callbacks\.TensorBoard": {
        "write_images": (_OFF, "weights are not logged as images"),
        "write_grads": (_OFF, "gradients are not logged"),
        **{
            f"embeddings_{name}": (_OFF, "embeddings are not logged")
            for name in ("freq", "layer_names", "metadata", "data")
        },
    },
    r"callbacks\.ModelCheckpoint": {"period": ((1,), "the model is now considered after every epoch")},
    r"layers\.Conv2DTranspose": {"output_shape": ((), "if the size differs now, set `output_padding`")},
    r"layers\.Embedding": {"dropout": (_OFF, "Keras 2 ignored it; add a SpatialDropout1D to have it")},
    r"layers\.BatchNormalization": {"mode": ((0,), "statistics are now per feature, with moving averages")},
    r"optimizers\.Nadam": {"schedule_decay": ((0.004,), "the momentum schedule is Keras 3's")},
}

# Keras 1 gave each side of a kernel as an argument of its own.
KERNEL_SIDES = {"2D": ("nb_row", "nb_col"), "3D": ("kernel_dim1", "kernel_dim2", "kernel_dim3")}
INITIALIZER_KEYWORDS = r"\w*initializer|(inner_)?init"
# Keras 1's functions of (shape, scale): today's class, given the scale.
SCALED_INITIALIZERS = {
    "normal": "RandomNormal(stddev={1})",
    "uniform": "RandomUniform(-{1}, {1})",
    "identity": "Identity({1})",
    "orthogonal": "Orthogonal({1})",
}
DIM_ORDERINGS = {"th": "channels_first", "tf": "channels_last", "default": None}
MERGE_MODES = {
    "sum": "add",
    "mul": "multiply",
    "ave": "average",
    "max": "maximum",
    "concat": "concatenate",
    "dot": "dot",
    "cos": "dot",
}

# Methods and attributes -------------------------------------------------------------------------------------

# Today's method, and the names of the old one's positional parameters after the first.
GENERATOR_METHODS = {
    "fit_generator": (
        "fit",
        "steps_per_epoch epochs verbose callbacks validation_data validation_steps class_weight",
    ),
    "evaluate_generator": ("evaluate", "steps"),
    "predict_generator": ("predict", "steps"),
}
# Keras 1 counted samples where there are now steps: the new keyword, and the one that holds the generator.
SAMPLE_COUNTS = {
    "samples_per_epoch": ("steps_per_epoch", "x"),
    "nb_val_samples": ("validation_steps", "validation_data"),
    "val_samples": ("steps", "x"),
}
OLD_METHODS = {
    *GENERATOR_METHODS,
    "predict_classes",
    "predict_proba",
    "reset_states",
    "save_weights",
    "load_weights",
}
ATTRIBUTES = {"_keras_shape": "shape", "nb_sample": "samples", "nb_class": "num_classes"}
OVERRIDES = {"get_output_shape_for": "compute_output_shape", "reset_states": "reset_state"}

# Until 2.3 the logs used one of each pair, whichever `compile` was given.
METRIC_SPELLINGS = {"acc": "accuracy"} | {
    short: name for short, name in _SHORT_LOSSES.items() if short != "kld"
}

# Defaults that changed --------------------------------------------------------------------------------------

# The parameters that followed the learning rate, among which `decay` stood.
OPTIMIZER_PARAMETERS = {
    "SGD": "momentum decay nesterov",
    "RMSprop": "rho epsilon decay",
    "Adam": "beta_1 beta_2 epsilon decay amsgrad",
    "Adamax": "beta_1 beta_2 epsilon decay",
    "Adadelta": "rho epsilon decay",
    "Adagrad": "epsilon decay",
}
LEARNING_RATES = {"SGD": 0.01}  # Today's, where it is not 0.001.
OLD_OPTIMIZERS = {
    "Adadelta": {"learning_rate": 1.0},
    "Adagrad": {"learning_rate": 0.01, "initial_accumulator_value": 0.0},
    "Adamax": {"learning_rate": 0.002},
    "Nadam": {"learning_rate": 0.002},
}
OLD_L1_L2 = 0.01
HARD_SIGMOID = "`hard_sigmoid` now has a slope of 1/6. `legacy_hard_sigmoid` has Keras 2's, of 0.2."
