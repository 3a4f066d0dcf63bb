"""DBNClassifier's test accuracy on MNIST. Usage: mnist_classifier.py MNIST_DIR 6x6|grey"""

import sys
from pathlib import Path

from common import mnist

from coldbelief import DBNClassifier

SETTINGS = {"6x6": {"hidden_layer_sizes": (36, 36)}, "grey": {"hidden_layer_sizes": (800, 500), "max_epochs": 40}}
train, test = mnist(Path(sys.argv[1]), sys.argv[2])
print(f"{DBNClassifier(**SETTINGS[sys.argv[2]], random_state=0).fit(*train).score(*test):.2%}")
