"""Objects that act at set points of `fit`, `evaluate` and `predict`."""

from kerasish.callbacks.base import Callback, CallbackList
from kerasish.callbacks.checkpoints import BackupAndRestore, ModelCheckpoint
from kerasish.callbacks.csv_logger import CSVLogger
from kerasish.callbacks.history import History
from kerasish.callbacks.lambda_callback import LambdaCallback
from kerasish.callbacks.learning_rate import LearningRateScheduler, ReduceLROnPlateau
from kerasish.callbacks.progress_bar import ProgressBar
from kerasish.callbacks.stopping import EarlyStopping, TerminateOnNaN
from kerasish.callbacks.tensorboard import TensorBoard
