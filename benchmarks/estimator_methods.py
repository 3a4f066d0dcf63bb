"""One estimator's methods, timed in turn, as JSON. everything.py runs it: estimator_methods.py NAME FOLDER

scikit-learn's nearest estimators, and Pillow's decoding, are here as yardsticks.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
from common import timed
from PIL import Image
from sklearn.neural_network import BernoulliRBM, MLPClassifier

import coldbelief
from coldbelief.data.images import image_files

name, folder = sys.argv[1], Path(sys.argv[2])
rows, table = pd.read_csv(folder / "rows.csv"), pd.read_csv(folder / "images.csv")
X, y, outcome = rows.filter(like="x").to_numpy(np.float32), rows["label"], rows[["time", "event"]]
images, labels = image_files([Path(path) for path in table["path"]]), table["label"]

peer_machine = {"fit": (X,), "partial_fit": (X,), "gibbs": (X,), "score_samples": (X,)}
machine = peer_machine | {"sample": (len(X),), "log_partition": (), "log_likelihood": (X,)}
classifier = {"fit": (X, y), "predict_proba": (X,)}
image_classifier = {"fit": (images, labels), "predict_proba": (images,)}
survival = {"fit": (X, outcome), "predict": (X,), "predict_survival": (X, [1]), "score": (X, outcome)}
decoder = SimpleNamespace(decode=lambda: [Image.open(path).load() and None for path in images.paths])
make, calls = {
    "RBM": (lambda: coldbelief.RBM(36, n_iter=5), machine | {"transform": (X,)}),
    "BernoulliRBM": (lambda: BernoulliRBM(36, n_iter=5), peer_machine | {"transform": (X,)}),
    "BoltzmannMachine": (lambda: coldbelief.BoltzmannMachine(n_iter=5), machine),
    "NBMF": (lambda: coldbelief.NBMF(max_iter=2), {"fit": (X,), "transform": (X,)}),
    "DBNClassifier": (lambda: coldbelief.DBNClassifier(), classifier | {"sample": (len(X),)}),
    "MLPClassifier": (lambda: MLPClassifier((128, 64), early_stopping=True), classifier),
    "DBNSurvival": (lambda: coldbelief.DBNSurvival(), survival),
    "ConvDBNClassifier": (lambda: coldbelief.ConvDBNClassifier(max_epochs=4), image_classifier),
    "TileDBN": (lambda: coldbelief.TileDBN(coldbelief.DBNClassifier(max_epochs=4)), image_classifier),
    "Pillow": (lambda: decoder, {"decode": ()}),
}[name]

model = make()
seconds = {method: timed(getattr(model, method), *arguments)[0] for method, arguments in calls.items()}
if hasattr(model, "save"):
    seconds["save"] = timed(model.save, folder / "model.safetensors")[0]
    seconds["load"] = timed(coldbelief.load, folder / "model.safetensors")[0]
(folder / "seconds.json").write_text(json.dumps(seconds))
