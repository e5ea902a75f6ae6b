"""Recurrent layers: a cell holds the mathematics of one step, and `RNN` runs it along a sequence."""

from kerasish.layers.recurrent.bidirectional import Bidirectional
from kerasish.layers.recurrent.cells import GRUCell, LSTMCell, SimpleRNNCell
from kerasish.layers.recurrent.convolutional import ConvLSTM1D, ConvLSTM2D, ConvLSTM3D
from kerasish.layers.recurrent.rnn import RNN
from kerasish.layers.recurrent.stacked import StackedRNNCells
from kerasish.layers.recurrent.standard import GRU, LSTM, SimpleRNN
