"""What a user would write in place of each offline command: pandas, scikit-learn and chemotools.

python commands_peer.py COMMAND, in the directory that benchmarks/commands.py writes. Each function
imports only what it needs, since that is part of its time.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import pandas as pd

TARGET = "moisture"


def read_table(name):
    frame = pd.read_csv(name, index_col=0)
    return frame, frame[[column for column in frame if column[0].isdigit()]]


def load_pickle(name):
    return pickle.loads(Path(name).read_bytes())


def run_fit():
    from sklearn.cross_decomposition import PLSRegression
    from sklearn.model_selection import GridSearchCV

    frame, spectra = read_table("primary.csv")
    # A coarse search, so that the large case ends in seconds; calibd tries 1 to 20 in ten folds.
    search = GridSearchCV(PLSRegression(scale=False), {"n_components": range(4, 21, 4)}, cv=5)
    search.fit(spectra.to_numpy(), frame[TARGET])
    Path("primary.pickle").write_bytes(pickle.dumps((search.best_estimator_, spectra)))


def run_standards():
    from sklearn.metrics import pairwise_distances

    _, spectra = load_pickle("primary.pickle")
    distances = pairwise_distances(spectra.to_numpy())
    selected = list(np.unravel_index(distances.argmax(), distances.shape))
    while len(selected) < 10:
        selected.append(distances[selected].min(axis=0).argmax())
    print(*spectra.index[selected], sep="\n")


def load_standards():
    pls, spectra = load_pickle("primary.pickle")
    _, secondary = read_table("standards.csv")
    return pls, secondary.to_numpy(), spectra.loc[secondary.index].to_numpy()


def run_transfer():
    from chemotools.adaptation import SpectralSpaceTransform

    pls, secondary, primary = load_standards()
    sst = SpectralSpaceTransform().fit(secondary, X_source=primary)
    Path("line.pickle").write_bytes(pickle.dumps((pls, sst)))


def run_compare():
    from chemotools.adaptation import DirectStandardization, SpectralSpaceTransform

    pls, secondary, primary = load_standards()
    for method in (SpectralSpaceTransform, DirectStandardization):
        transferred = [
            method()
            .fit(np.delete(secondary, row, 0), X_source=np.delete(primary, row, 0))
            .transform(secondary[[row]])
            for row in range(len(primary))
        ]
        print(method.__name__, np.std(pls.predict(np.vstack(transferred)) - pls.predict(primary)))


def predict_scans():
    pls, sst = load_pickle("line.pickle")
    frame, spectra = read_table("scans.csv")
    return frame, pd.Series(pls.predict(sst.transform(spectra.to_numpy())), frame.index)


def run_predict():
    predict_scans()[1].to_csv(sys.stdout)


def run_validate():
    frame, predictions = predict_scans()
    errors = predictions - frame[TARGET]
    print(errors.mean(), errors.std(), np.polyfit(predictions, frame[TARGET], 1))


def run_inspect():
    frame, spectra = read_table("scans.csv")
    print(spectra.shape, spectra.to_numpy().min(), frame[TARGET].describe())


def run_convert():
    read_table("scans.csv")[0].to_csv(sys.stdout)


if __name__ == "__main__":
    globals()[f"run_{sys.argv[1]}"]()
