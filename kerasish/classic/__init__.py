"""The classic networks, each with its own learning rule, under `Model`'s `fit`, `predict` and `save`."""

from kerasish.classic.art import ART1, FuzzyART
from kerasish.classic.boltzmann import RBM
from kerasish.classic.deep_belief import DBN
from kerasish.classic.echo_state import EchoStateNetwork
from kerasish.classic.faults import damage, fault_tolerance, repair
from kerasish.classic.linear import Adaline, Hebb, MPNeuron
from kerasish.classic.memory import BAM, ContinuousHopfield, Hopfield
from kerasish.classic.neocognitron import Neocognitron
from kerasish.classic.network import Network
from kerasish.classic.perceptron import Perceptron
from kerasish.classic.plasticity import kill_units, kill_weights, prune, release, shrink, sparsity, widen
from kerasish.classic.rbf import RBFNetwork
from kerasish.classic.som import SOM
from kerasish.layers import LIF, RBF, LatencyEncoder, RateEncoder, SpikeCount
